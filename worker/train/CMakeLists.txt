add_subdirectory(checkpoints)

shardrun_library(train
  SOURCES
    companions.cpp disk_plan.cpp divergence.cpp evaluation.cpp gradient_step.cpp job_command.cpp memory_plan.cpp
    model_files.cpp plan_command.cpp profiler.cpp scores.cpp trainer.cpp training_rank.cpp utilization.cpp
    verify.cpp workload.cpp
  PUBLIC shardrun::worker_checkpoints
  PRIVATE shardrun::rank shardrun::control shardrun::data shardrun::memory shardrun::models shardrun::onnx
          shardrun::ops shardrun::zero shardrun::config shardrun::hub)
