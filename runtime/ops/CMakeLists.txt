shardrun_library(ops
  SOURCES attention.cpp backend.cpp cross_entropy.cpp dropout.cpp flat.cpp gpu.cpp matmul.cpp operands.cpp
          self_check.cpp threads.cpp tokens.cpp
  PUBLIC shardrun::base shardrun::kernels shardrun::torch
  PRIVATE ${CMAKE_DL_LIBS})
if(SHARDRUN_CUDA)
  add_dependencies(shardrun_ops cuda_module)
endif()

shardrun_library(update SOURCES ../optim/methods.cpp ../optim/newton_schulz.cpp ../optim/update.cpp
  PUBLIC shardrun::config shardrun::ops)
