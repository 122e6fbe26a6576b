shardrun_library(hosted
  SOURCES model.cpp python_call.cpp source.cpp split_batch.cpp
  PUBLIC shardrun::models
  PRIVATE shardrun::checkpoint shardrun::ops)
