shardrun_library(hosted
  SOURCES length_groups.cpp model.cpp python_call.cpp source.cpp
  PUBLIC shardrun::models
  PRIVATE shardrun::checkpoint shardrun::ops)
