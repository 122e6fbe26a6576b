#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/base/progress.h"
#include "runtime/base/state.h"
#include "runtime/offload/state_array.h"
#include "runtime/zero/state/changes.h"
#include "runtime/zero/state/context.h"

namespace shardrun::zero {

/// This rank's state, in arrays laid out as the owned share, and its access by parameter and slot.
struct StateArrays {
  /// The grain of a walk over offloaded state, which bounds its buffers.
  static constexpr std::int64_t kChunkNumel = 1 << 20;

  /// The master first. A frozen parameter has no other.
  std::vector<std::string> slots(int parameter) const;

  /// Any part of the parameter's owned piece. Safe from another thread while nothing changes the state.
  void read(int parameter, const std::string& slot, std::int64_t begin, std::span<float> out) const;
  /// Applies the owned part of a change to a whole parameter.
  void write(int parameter, const std::string& slot, const Change& change) const;
  void load(const StateReader& read, bool with_moments, const Progress& progress) const;

  Context& context;
  offload::StateArray* master = nullptr;
  std::vector<std::string> moment_names;
  std::vector<offload::StateArray*> moments;
  offload::StateArray* gradient = nullptr;
  /// Optional: gets the masters in the compute type.
  offload::StateArray* compute = nullptr;
  /// The frozen units, in the compute type. They are in none of the others.
  offload::StateArray* frozen = nullptr;
};

}  // namespace shardrun::zero
