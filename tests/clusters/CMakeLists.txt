shardrun_test(sites LABEL unit SOURCES hostfile_test.cpp slurm_test.cpp LIBRARIES shardrun::sites)
