#pragma once

#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace shardrun::zero {

struct Parameter {
  /// The group of a parameter that the engine's optimizer does not update.
  static constexpr int kFrozen = -1;

  /// A complex parameter counts as its pairs of parts, which stay in fp32.
  std::int64_t numel() const { return tensor.numel() * (tensor.is_complex() ? 2 : 1); }
  std::vector<std::int64_t> shape() const {
    std::vector<std::int64_t> sizes = tensor.sizes().vec();
    if (tensor.is_complex()) sizes.push_back(2);
    return sizes;
  }

  /// Whether it is to have weights and no other state.
  bool frozen() const {
    return !has_state && !tensor.is_complex() && (group == kFrozen || !tensor.requires_grad());
  }

  std::string name;
  /// A contiguous leaf of the compute type or complex64, on the engine's device, with a storage of its own.
  /// The engine takes that storage over and drops its content; values come from Engine::load_state.
  at::Tensor tensor;
  /// Indexes the settings given to Engine::step.
  int group = 0;
  /// Gives it a master, a gradient and moments even while it is in no group or needs no gradient.
  bool has_state = false;
  /// Whether it is known to belong to the task's head, whatever its name. Muon leaves a head to AdamW.
  bool in_head = false;
};

/// A tensor's values in one dimension, with a complex number as two.
inline at::Tensor flat_parts(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.detach().resolve_conj().contiguous().view(-1);
  return flat.is_complex() ? flat.view(c10::toRealValueType(flat.scalar_type())) : flat;
}

}  // namespace shardrun::zero
