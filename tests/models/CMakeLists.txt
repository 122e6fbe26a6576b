# The Python tests drive this program, and compare what it computes with transformers.
add_executable(model_probe probe.cpp)
target_link_libraries(model_probe PRIVATE shardrun::models shardrun::checkpoint shardrun::memory)
target_compile_options(model_probe PRIVATE -O0)
