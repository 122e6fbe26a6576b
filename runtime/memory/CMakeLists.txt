shardrun_library(memory
  SOURCES cpu_allocator.cpp heap.cpp
  PUBLIC shardrun::torch
  PRIVATE shardrun::base)
