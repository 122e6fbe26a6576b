#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/base/progress.h"
#include "runtime/base/state.h"
#include "runtime/offload/state_array.h"
#include "runtime/zero/state/changes.h"
#include "runtime/zero/state/context.h"
#include "runtime/zero/state/displaced_masters.h"
#include "runtime/zero/state/moments.h"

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
  /// Whether the gradient's array is a Bf16Array.
  bool bf16_sums = false;
};

Tiers tiers_for(const config::EngineConfig& config);

/// This rank's state arrays (see Note [Units and shards]), and access to them by parameter. A slot is one
/// kind of state: the master, the gradient or one of the optimizer's moments.
struct StateArrays {
  /// Offloaded state is moved this many elements at a time, which bounds the buffers.
  static constexpr std::int64_t kChunkNumel = 1 << 20;

  /// Names the master, then the moments unless the parameter is frozen, and then its own slots.
  std::vector<std::string> slots(int parameter) const;

  /// Returns the parameter's owned piece in fp32. It may be a copy, so a change counts only once it is
  /// stored.
  at::Tensor piece(int parameter, const std::string& slot) const;
  /// Sets the owned piece. A slot that the parameter lacks becomes its own, and may share the values' memory.
  void store(int parameter, const std::string& slot, const at::Tensor& values);
  /// Removes a slot of the parameter's own, and zeroes any other.
  void remove(int parameter, const std::string& slot);

  /// Reads any part of the parameter's owned piece. Another thread may call it while nothing changes the
  /// state.
  void read(int parameter, const std::string& slot, std::int64_t begin, std::span<float> out) const;
  /// Applies the owned part of a change to a whole parameter.
  void write(int parameter, const std::string& slot, const Change& change);
  void load(const StateReader& read, bool with_moments, const Progress& progress);

  Context& context;
  offload::StateArray* master = nullptr;
  Moments moments;
  offload::StateArray* gradient = nullptr;
  /// A copy of the masters in the compute type, which the optimizer keeps current. It may be null.
  offload::StateArray* compute = nullptr;
  /// The frozen units, in the compute type. They are in none of the others.
  offload::StateArray* frozen = nullptr;
  /// Where the optimizer runs, and so where the parameters' own slots are.
  c10::Device optimizer_device = c10::kCPU;
  /// By parameter, owned pieces that are in no array: the state of a user's optimizer, and on the host a
  /// frozen parameter's master, if the compute type would round it.
  std::vector<std::map<std::string, at::Tensor>> own_slots{context.parameters.size()};
  DisplacedMasters displaced{context.dtype};
};

}  // namespace shardrun::zero
