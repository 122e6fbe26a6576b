shardrun_test(offload LABEL unit SOURCES offload_test.cpp LIBRARIES shardrun::offload shardrun::memory)
