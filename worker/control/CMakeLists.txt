shardrun_library(control
  SOURCES control.cpp injection.cpp link.cpp
  PUBLIC shardrun::protocol
  PRIVATE shardrun::rpc)
