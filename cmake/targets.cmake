add_library(shardrun_options INTERFACE)
target_include_directories(shardrun_options INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_options(shardrun_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

# shardrun_library(NAME SOURCES file... [PUBLIC library...] [PRIVATE library...])
# Defines the static library shardrun::NAME.
function(shardrun_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(shardrun_${name} STATIC ${ARG_SOURCES})
  add_library(shardrun::${name} ALIAS shardrun_${name})
  target_link_libraries(shardrun_${name} PUBLIC shardrun_options ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()

# shardrun_test(NAME LABEL unit|multirank|gpu SOURCES file... LIBRARIES library...)
# Defines the GoogleTest program NAME_test.
function(shardrun_test name)
  cmake_parse_arguments(ARG "" "LABEL" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name}_test ${ARG_SOURCES})
  target_link_libraries(${name}_test PRIVATE shardrun_options GTest::gmock_main ${ARG_LIBRARIES})
  # Tests are quicker to run unoptimised than to optimise.
  target_compile_options(${name}_test PRIVATE -O0)
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 120
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} PROPERTIES LABELS ${ARG_LABEL} TIMEOUT 300)
endfunction()
