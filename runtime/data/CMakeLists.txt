find_package(PkgConfig REQUIRED)
pkg_check_modules(text_libraries REQUIRED IMPORTED_TARGET libutf8proc libpcre2-8 libxxhash zlib)
pkg_check_modules(parquet REQUIRED IMPORTED_TARGET parquet)
find_package(protobuf CONFIG REQUIRED)
find_library(SENTENCEPIECE_LIBRARY sentencepiece REQUIRED)

shardrun_library(data
  SOURCES
    classes.cpp collate.cpp dataset.cpp label_checks.cpp labels.cpp layout.cpp parallel_reader.cpp preparation.cpp
    row_builder.cpp row_ids.cpp sampler.cpp unicode.cpp
    chat/chat_rows.cpp chat/columns.cpp chat/renderer.cpp chat/spellings.cpp chat/templates.cpp packing.cpp
    cache/folder.cpp cache/key.cpp cache/row_file.cpp
    formats/byte_stream.cpp formats/delimited.cpp formats/fields.cpp formats/header.cpp formats/json_records.cpp
    formats/open.cpp formats/records.cpp formats/text_stream.cpp
    tokenizer/added_tokens.cpp tokenizer/characters.cpp tokenizer/family.cpp tokenizer/files.cpp
    tokenizer/normalizer.cpp tokenizer/pattern.cpp tokenizer/post_processor.cpp tokenizer/pre_tokenizer.cpp
    tokenizer/spec.cpp tokenizer/tokenizer.cpp tokenizer/vocabulary_files.cpp tokenizer/word_model.cpp
    tokenizer/detokenizer.cpp tokenizer/marian.cpp
    lists/cells.cpp lists/generation.cpp lists/list_classes.cpp lists/list_rows.cpp lists/multi_label_rows.cpp
    lists/seq2seq_rows.cpp lists/tagged_rows.cpp
    scores/entities.cpp scores/stemmer.cpp scores/text_scores.cpp
  PUBLIC shardrun::base
  PRIVATE PkgConfig::text_libraries ${SENTENCEPIECE_LIBRARY} protobuf::libprotobuf absl::strings ${CMAKE_DL_LIBS})

# A program finds the module from its own folder, in the build tree and once installed.
set(module_folder lib/shardrun)
add_library(shardrun_parquet MODULE parquet/module.cpp unicode.cpp)
target_link_libraries(shardrun_parquet PRIVATE
  shardrun_options fmt::fmt PkgConfig::parquet PkgConfig::text_libraries)
set_target_properties(shardrun_parquet PROPERTIES
  PREFIX "" OUTPUT_NAME parquet LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${module_folder}
  INSTALL_RPATH "$ORIGIN/.." INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS shardrun_parquet LIBRARY DESTINATION ${module_folder})
add_dependencies(shardrun_data shardrun_parquet)
target_compile_definitions(shardrun_data PRIVATE
  PCRE2_CODE_UNIT_WIDTH=8 SHARDRUN_PARQUET_MODULE="../${module_folder}/parquet.so")
