add_subdirectory(doctor)
add_subdirectory(train)

add_executable(shardrun-worker main.cpp)
target_link_libraries(shardrun-worker PRIVATE
  shardrun::train shardrun::rank shardrun::zero shardrun::comm shardrun::ops shardrun::kernels shardrun::update
  shardrun::offload shardrun::memory shardrun::models shardrun::onnx shardrun::data shardrun::checkpoint
  shardrun::weights shardrun::base
  # These are not optimised, and the linker keeps the first copy of each inline function. So they come last, and
  # whatever has to be fast is named above, though `train` would bring it too.
  shardrun::config shardrun::doctor shardrun::hub rt)
add_dependencies(programs shardrun-worker)
