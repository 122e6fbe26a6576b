shardrun_test(sampler LABEL unit SOURCES sampler_test.cpp LIBRARIES shardrun::data)

add_executable(data_probe data_probe.cpp)
target_link_libraries(data_probe PRIVATE shardrun::data)
target_compile_options(data_probe PRIVATE -O0)
