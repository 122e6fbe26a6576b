shardrun_test(library LABEL unit SOURCES module_test.cpp LIBRARIES shardrun::engine)
target_compile_options(library_test PRIVATE -UAT_PER_OPERATOR_HEADERS)
set_property(TARGET library_test APPEND PROPERTY INSTALL_RPATH "$ORIGIN/../../lib")
