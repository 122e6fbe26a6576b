shardrun_library(doctor
  SOURCES doctor.cpp gpus.cpp self_tests.cpp
  PRIVATE shardrun::base shardrun::comm shardrun::ops)
set_source_files_properties(doctor.cpp PROPERTIES COMPILE_DEFINITIONS
  "SHARDRUN_VERSION=\"${PROJECT_VERSION}\";SHARDRUN_TORCH_VERSION=\"${Torch_VERSION}\"")
# This code mostly waits for others, so its time to compile matters more than its speed.
target_compile_options(shardrun_doctor PRIVATE -O0)
