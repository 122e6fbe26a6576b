find_package(PkgConfig REQUIRED)
pkg_check_modules(unicode REQUIRED IMPORTED_TARGET libutf8proc libpcre2-8)

shardrun_library(data
  SOURCES
    collate.cpp dataset.cpp labels.cpp layout.cpp row_builder.cpp rows.cpp sampler.cpp unicode.cpp
    formats/delimited.cpp formats/json_records.cpp formats/records.cpp formats/text_file.cpp
    tokenizer/added_tokens.cpp tokenizer/characters.cpp tokenizer/normalizer.cpp tokenizer/pattern.cpp
    tokenizer/post_processor.cpp tokenizer/pre_tokenizer.cpp tokenizer/spec.cpp tokenizer/tokenizer.cpp
    tokenizer/word_model.cpp
  PUBLIC shardrun::base
  PRIVATE PkgConfig::unicode)
target_compile_definitions(shardrun_data PRIVATE PCRE2_CODE_UNIT_WIDTH=8)
