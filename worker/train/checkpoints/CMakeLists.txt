shardrun_library(worker_checkpoints
  SOURCES
    best_checkpoint.cpp checkpoints.cpp export_command.cpp folder_model.cpp run_identity.cpp run_record.cpp
    run_start.cpp training_settings.cpp
  PUBLIC shardrun::base shardrun::checkpoint
  PRIVATE shardrun::rank shardrun::config shardrun::onnx_file shardrun::optim shardrun::update
          shardrun::zero_checkpointing)
