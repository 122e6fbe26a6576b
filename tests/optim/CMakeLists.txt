shardrun_test(optim LABEL unit SOURCES optim_test.cpp LIBRARIES shardrun::config shardrun::optim)
