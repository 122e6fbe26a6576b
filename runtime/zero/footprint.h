#pragma once

#include <cstdint>
#include <span>

#include "runtime/config/engine_config.h"

namespace shardrun::zero {

struct Parameter;

/// Without a GPU, `device` and `host` are the same memory.
struct Bytes {
  std::int64_t device = 0;
  std::int64_t host = 0;
  std::int64_t disk = 0;
};

/// What one rank's engine will hold, for planning. The state is exact, and the rest estimates the peak.
struct Footprint {
  /// Weights in the compute type, gradient sums, masters and moments.
  Bytes state;
  /// Gathered units, buckets, and what offloading passes through.
  Bytes buffers;
  /// What the device briefly needs besides: the largest parameter's gradient, or at stage 3 that parameter.
  std::int64_t largest_parameter = 0;
  /// What the device needs during the update, when the activations have gone.
  std::int64_t update = 0;
};

Footprint footprint(std::span<const Parameter> parameters, const config::EngineConfig& config, int world_size,
                    bool on_gpu);

}  // namespace shardrun::zero
