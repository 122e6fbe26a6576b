#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/base/progress.h"
#include "runtime/base/state.h"
#include "runtime/offload/state_array.h"
#include "runtime/zero/state/changes.h"
#include "runtime/zero/state/context.h"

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

/// This rank's state arrays (see Note [Units and shards]), and access to them by parameter. A slot is one
/// kind of state: the master, the gradient or one of the optimizer's moments.
struct StateArrays {
  /// Offloaded state is moved this many elements at a time, which bounds the buffers.
  static constexpr std::int64_t kChunkNumel = 1 << 20;

  /// Names the master, and then the moments unless the parameter is frozen.
  std::vector<std::string> slots(int parameter) const;

  /// Reads any part of the parameter's owned piece. Another thread may call it while nothing changes the
  /// state.
  void read(int parameter, const std::string& slot, std::int64_t begin, std::span<float> out) const;
  /// Applies the owned part of a change to a whole parameter.
  void write(int parameter, const std::string& slot, const Change& change) const;
  void load(const StateReader& read, bool with_moments, const Progress& progress) const;

  Context& context;
  offload::StateArray* master = nullptr;
  std::vector<std::string> moment_names;
  std::vector<offload::StateArray*> moments;
  offload::StateArray* gradient = nullptr;
  /// A copy of the masters in the compute type, which the optimizer keeps current. It may be null.
  offload::StateArray* compute = nullptr;
  /// The frozen units, in the compute type. They are in none of the others.
  offload::StateArray* frozen = nullptr;
};

}  // namespace shardrun::zero
