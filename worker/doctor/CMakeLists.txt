shardrun_library(doctor
  SOURCES doctor.cpp host.cpp self_tests.cpp $<IF:$<BOOL:${SHARDRUN_CUDA}>,gpus_cuda.cpp,gpus_none.cpp>
  PRIVATE shardrun::base shardrun::comm shardrun::ops)
set_source_files_properties(doctor.cpp PROPERTIES COMPILE_DEFINITIONS
  "SHARDRUN_VERSION=\"${PROJECT_VERSION}\";SHARDRUN_TORCH_VERSION=\"${Torch_VERSION}\"")
if(SHARDRUN_CUDA)
  target_include_directories(shardrun_doctor SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
endif()
