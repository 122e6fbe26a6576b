add_subdirectory(checkpoints)
add_subdirectory(control)
add_subdirectory(doctor)

add_executable(shardrun-worker
  companions.cpp device.cpp disk_plan.cpp divergence.cpp evaluation.cpp gradient_step.cpp job_command.cpp
  main.cpp memory_plan.cpp model_files.cpp plan_command.cpp profiler.cpp rank.cpp scores.cpp trainer.cpp utilization.cpp
  verify.cpp workload.cpp)
target_link_libraries(shardrun-worker PRIVATE
  shardrun::comm shardrun::control shardrun::data shardrun::memory shardrun::models shardrun::onnx shardrun::ops
  shardrun::worker_checkpoints shardrun::zero
  # Last, since they are not optimised, and the linker keeps the first copy of each inline function.
  shardrun::config shardrun::doctor shardrun::hub rt)
add_dependencies(programs shardrun-worker)
