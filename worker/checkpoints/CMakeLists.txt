shardrun_library(worker_checkpoints
  SOURCES checkpoints.cpp export_command.cpp run_identity.cpp
  PUBLIC shardrun::base
  PRIVATE shardrun::checkpoint shardrun::comm shardrun::onnx_file shardrun::update shardrun::zero_checkpointing)
