# libfuzzer.cpp is here only so that it keeps compiling. The host lists' sources spare the test the launcher.
set(sites ${PROJECT_SOURCE_DIR}/launcher/sites)
shardrun_test(mutation LABEL unit
  SOURCES libfuzzer.cpp limits_test.cpp mutation_test.cpp targets.cpp ${sites}/host_list.cpp ${sites}/hostfile.cpp
  LIBRARIES shardrun::checkpoint shardrun::config shardrun::data shardrun::onnx_file)
