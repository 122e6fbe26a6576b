shardrun_test(memory LABEL unit SOURCES memory_test.cpp LIBRARIES shardrun::memory)
