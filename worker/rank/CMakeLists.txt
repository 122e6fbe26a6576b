shardrun_library(rank
  SOURCES checkpoint_writer.cpp device.cpp rank.cpp save_policy.cpp stop_signals.cpp
  PUBLIC shardrun::checkpoint shardrun::comm shardrun::control_state shardrun::zero
  PRIVATE shardrun::memory rt)
