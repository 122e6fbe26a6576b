# All that a model needs to know of an engine.
shardrun_library(zero_access SOURCES dispatch/embedding.cpp dispatch/engine_lock.cpp dispatch/managed_storage.cpp
  PUBLIC shardrun::torch PRIVATE shardrun::ops)

shardrun_library(zero
  SOURCES engine.cpp engine_parts.cpp engine_passes.cpp engine_rebuild.cpp engine_step.cpp footprint.cpp
          shard_access.cpp
          dispatch/derived_weights.cpp dispatch/exact_writes.cpp
          dispatch/interceptor.cpp dispatch/mixed_types.cpp dispatch/pointer_guard.cpp
          dispatch/raw_pointers.cpp
          gradients/gradient_hook.cpp gradients/gradients.cpp
          gradients/replicated_gradients.cpp gradients/row_gradients.cpp gradients/sharded_gradients.cpp
          gradients/unit_sums.cpp
          rounds/rounds.cpp rounds/user_collectives.cpp
          state/changes.cpp state/displaced_masters.cpp state/layout.cpp state/matrix_waves.cpp state/moments.cpp
          state/piece_gather.cpp state/row_selection.cpp state/sharded_muon.cpp
          state/sharded_optimizer.cpp state/staging.cpp state/state_arrays.cpp
          weights/parameter_storage.cpp weights/replicated_weights.cpp weights/residency.cpp
          weights/sharded_weights.cpp
  PUBLIC shardrun::base shardrun::optim shardrun::torch shardrun::zero_access
  PRIVATE shardrun::comm shardrun::offload shardrun::ops shardrun::update)

shardrun_library(zero_checkpointing SOURCES checkpointing.cpp PUBLIC shardrun::checkpoint shardrun::zero)
