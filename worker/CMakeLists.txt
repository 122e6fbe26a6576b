add_subdirectory(checkpoints)
add_subdirectory(control)
add_subdirectory(doctor)

add_executable(shardrun-worker
  device.cpp evaluation.cpp gradient_step.cpp job_command.cpp main.cpp model_files.cpp rank.cpp scores.cpp trainer.cpp
  verify.cpp workload.cpp plan/memory_plan.cpp plan/plan_command.cpp)
target_link_libraries(shardrun-worker PRIVATE
  shardrun::comm shardrun::config shardrun::control shardrun::data shardrun::doctor shardrun::hub shardrun::memory shardrun::models
  shardrun::onnx shardrun::ops shardrun::worker_checkpoints shardrun::zero rt)
add_dependencies(programs shardrun-worker)
