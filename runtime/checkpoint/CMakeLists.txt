shardrun_library(checkpoint
  SOURCES float_types.cpp safetensors.cpp
  PUBLIC shardrun::base)
