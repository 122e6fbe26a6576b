shardrun_library(worker_checkpoints
  SOURCES best_checkpoint.cpp checkpoints.cpp export_command.cpp run_identity.cpp
  PUBLIC shardrun::base shardrun::checkpoint
  PRIVATE shardrun::comm shardrun::onnx_file shardrun::update shardrun::zero_checkpointing)
