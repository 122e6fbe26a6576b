if(SHARDRUN_CUDA)
  set(pinning pinning_cuda.cpp)
else()
  set(pinning pinning_none.cpp)
endif()

shardrun_library(offload
  SOURCES disk_array.cpp memory_array.cpp scratch_file.cpp ${pinning}
  PUBLIC shardrun::base shardrun::torch
  PRIVATE shardrun::memory)
