shardrun_test(comm LABEL multirank SOURCES comm_test.cpp LIBRARIES shardrun::comm)
shardrun_test(nccl LABEL gpu SOURCES nccl_test.cpp LIBRARIES shardrun::comm)
