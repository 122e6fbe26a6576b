#pragma once

#include <functional>
#include <vector>

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <c10/core/TensorOptions.h>

#include "runtime/comm/collectives.h"
#include "runtime/offload/state_array.h"
#include "runtime/zero/rounds/rounds.h"
#include "runtime/zero/state/layout.h"
#include "runtime/zero/state/parameter.h"
#include "runtime/zero/state/staging.h"

namespace shardrun::zero {

/// What the parts of one engine share.
struct Context {
  std::vector<Parameter> parameters;
  comm::Collectives& collectives;
  c10::Device device;
  /// The compute type, in which the model sees its weights and makes its gradients.
  c10::ScalarType dtype;
  Layout layout;
  /// This rank's slice in a gather or a reduction.
  Share shard;
  /// What this rank's optimizer updates: the shard, or at stage 0 everything.
  Share owned;
  Rounds::Participant rounds;
  Staging staging;
  /// See Engine::before_state_changes.
  std::function<void()> release_state = [] {};

  const Unit& unit(int index) const { return layout.units()[index]; }
  /// The type of a unit's weights and gradients.
  c10::ScalarType dtype_of(int index) const { return unit(index).fp32 ? c10::kFloat : dtype; }
  c10::TensorOptions options(c10::ScalarType type) const { return c10::TensorOptions(type).device(device); }

  /// Where this rank's shard of a unit lies in a state array.
  offload::Range shard_range(int index) const {
    return {shard.begin_in_array(unit(index)), shard.numel(unit(index))};
  }

  /// The same for the part that this rank owns.
  offload::Range owned_range(int index) const {
    return {owned.begin_in_array(unit(index)), owned.numel(unit(index))};
  }
};

}  // namespace shardrun::zero
