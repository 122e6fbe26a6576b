shardrun_library(ops
  SOURCES cpu_backend.cpp cross_entropy.cpp flat.cpp no_cuda_backend.cpp operands.cpp
  PUBLIC shardrun::base shardrun::kernels shardrun::torch)

shardrun_library(update SOURCES ../optim/update.cpp PUBLIC shardrun::ops)
