#pragma once

#include <optional>

#include "runtime/config/engine_config.h"

namespace shardrun::zero {

/// Where each kind of per-rank state lives; config::Offload::kNone is the device.
struct Tiers {
  /// Unset where the replicated fp32 weights serve as the masters.
  std::optional<config::Offload> master;
  config::Offload moments{};
  /// Unset below stage 2, where each rank sums full gradients on the device.
  std::optional<config::Offload> gradient;
  /// A copy of the shard in the compute type, for stage 3 to gather from. If unset, it gathers from the
  /// masters.
  std::optional<config::Offload> compute;
};

Tiers tiers_for(const config::EngineConfig& config);

}  // namespace shardrun::zero
