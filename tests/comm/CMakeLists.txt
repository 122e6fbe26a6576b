shardrun_test(comm LABEL multirank SOURCES comm_test.cpp LIBRARIES shardrun::comm)
