shardrun_library(job_rpc SOURCES job_convert.cpp PUBLIC shardrun::rpc)
shardrun_proto(shardrun_job_rpc shardrun/v1/job)
