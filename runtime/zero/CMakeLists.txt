shardrun_library(zero
  SOURCES engine.cpp footprint.cpp gradients.cpp interceptor.cpp layout.cpp pager.cpp replicated.cpp residency.cpp
          rounds.cpp sharded_gradients.cpp sharded_optimizer.cpp staging.cpp tiers.cpp
  PUBLIC shardrun::base shardrun::optim shardrun::torch
  PRIVATE shardrun::comm shardrun::offload shardrun::ops shardrun::update)
