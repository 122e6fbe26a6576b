shardrun_library(train
  SOURCES
    attachments.cpp disk_plan.cpp evaluation.cpp gradient_step.cpp job_command.cpp memory_plan.cpp model_files.cpp
    optimizer_groups.cpp plan_advice.cpp
    plan_command.cpp profiler.cpp trainer.cpp training_rank.cpp utilization.cpp verify.cpp workload.cpp
    chat_files.cpp predictions.cpp scores.cpp
    implementation.cpp python_process.cpp checkpoints/buffers.cpp
    checkpoints/best_checkpoint.cpp checkpoints/checkpoints.cpp checkpoints/export_command.cpp
    checkpoints/folder_model.cpp checkpoints/run_identity.cpp checkpoints/run_record.cpp checkpoints/run_start.cpp
    checkpoints/training_settings.cpp
    dataset_files.cpp early_stopping.cpp glue.cpp tracker_settings.cpp
    adapter.cpp stored_adapter.cpp checkpoints/adapter_export.cpp checkpoints/finished_adapter.cpp
    checkpoints/frozen_base.cpp
  PUBLIC shardrun::base shardrun::checkpoint
  PRIVATE shardrun::rank shardrun::control shardrun::data shardrun::hosted shardrun::memory shardrun::models
          shardrun::onnx shardrun::onnx_file shardrun::ops shardrun::optim shardrun::update shardrun::zero
          shardrun::zero_checkpointing shardrun::config shardrun::hub)
