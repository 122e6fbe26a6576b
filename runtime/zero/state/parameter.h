#pragma once

#include <string>

#include <ATen/core/Tensor.h>

namespace shardrun::zero {

struct Parameter {
  /// The group of a parameter that is never updated. One that does not require a gradient is frozen too.
  static constexpr int kFrozen = -1;

  std::string name;
  /// A contiguous leaf of the compute type, on the engine's device, with a storage of its own. The
  /// engine takes that storage over and drops its content; values come from Engine::load_state.
  at::Tensor tensor;
  /// Indexes the settings given to Engine::step.
  int group = 0;
};

}  // namespace shardrun::zero
