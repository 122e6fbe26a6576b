# All that a model needs to know of an engine.
shardrun_library(page SOURCES lookup.cpp page.cpp PUBLIC shardrun::torch PRIVATE shardrun::ops)

shardrun_library(zero
  SOURCES buckets.cpp changes.cpp engine.cpp footprint.cpp foreign.cpp gradient_hook.cpp gradients.cpp
          interceptor.cpp layout.cpp mixed_types.cpp pager.cpp pages.cpp parts.cpp replicated.cpp residency.cpp
          rounds.cpp row_gradients.cpp rows.cpp sharded_gradients.cpp sharded_optimizer.cpp staging.cpp
          state_arrays.cpp storage.cpp tiers.cpp
  PUBLIC shardrun::base shardrun::optim shardrun::page shardrun::torch
  PRIVATE shardrun::comm shardrun::offload shardrun::ops shardrun::update)

shardrun_library(zero_checkpointing SOURCES checkpointing.cpp PUBLIC shardrun::checkpoint shardrun::zero)
