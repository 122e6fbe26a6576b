add_library(shardrun_engine SHARED
  adoption.cpp
  automatic_saves.cpp
  binding.cpp
  buffer_terms.cpp
  byte_shard.cpp
  checkpoints.cpp
  config.cpp
  cpu_matmuls.cpp
  engine.cpp
  engine_state.cpp
  first_values.cpp
  gathered.cpp
  init_shards.cpp
  init_storage.cpp
  module.cpp
  pointers.cpp
  process.cpp
  random_state.cpp
  threads.cpp
  torch_store.cpp)
add_library(shardrun::engine ALIAS shardrun_engine)
set_target_properties(shardrun_engine PROPERTIES
  OUTPUT_NAME shardrun EXPORT_NAME engine LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
target_compile_features(shardrun_engine INTERFACE cxx_std_20)
target_include_directories(shardrun_engine PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(shardrun_engine
  PUBLIC $<BUILD_INTERFACE:shardrun_options> $<BUILD_INTERFACE:shardrun::torch> $<INSTALL_INTERFACE:torch> fmt::fmt
  PRIVATE shardrun::rank shardrun::zero shardrun::comm shardrun::ops shardrun::kernels shardrun::update
          shardrun::offload shardrun::memory shardrun::zero_checkpointing shardrun::checkpoint shardrun::control
          # Last, as in worker/CMakeLists.txt.
          shardrun::config)
target_link_options(shardrun_engine PRIVATE LINKER:--no-undefined)

# Users build it against the installed package; this is for the linter.
add_executable(library_example EXCLUDE_FROM_ALL example/train.cpp)
target_link_libraries(library_example PRIVATE shardrun::engine)
target_compile_options(library_example PRIVATE -UAT_PER_OPERATOR_HEADERS)

install(TARGETS shardrun_engine EXPORT shardrun LIBRARY DESTINATION lib)
install(DIRECTORY include/shardrun DESTINATION include)
foreach(header runtime/base/error.h runtime/config/engine_config.h)
  get_filename_component(folder ${header} DIRECTORY)
  install(FILES ${PROJECT_SOURCE_DIR}/${header} DESTINATION include/shardrun/${folder})
endforeach()

include(CMakePackageConfigHelpers)
write_basic_package_version_file(shardrun-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT shardrun NAMESPACE shardrun:: FILE shardrun-targets.cmake DESTINATION lib/cmake/shardrun)
install(FILES shardrun-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/shardrun-config-version.cmake
  DESTINATION lib/cmake/shardrun)
