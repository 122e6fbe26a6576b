#pragma once

#include <cstdint>
#include <functional>

#include <ATen/core/Tensor.h>

#include "runtime/compat/torch.h"

namespace shardrun::zero {

/// While it exists, each gradient that autograd accumulates in the parameter goes to `take`, and the
/// parameter's own grad() is left undefined.
class GradientHook {
 public:
  GradientHook(at::Tensor parameter, std::function<void(const at::Tensor& gradient)> take);
  GradientHook(const GradientHook&) = delete;
  GradientHook& operator=(const GradientHook&) = delete;
  ~GradientHook();

  /// Call this before a backward pass. set_(), or a change of type, gives the parameter a new accumulator
  /// node, which needs the hook again.
  void renew();
  /// Whether only this hook would see the gradient in the backward pass under way. If so, the gradient may
  /// bypass autograd without anyone noticing.
  bool is_only_reader() const;

 private:
  void remove();

  const at::Tensor parameter_;
  const std::function<void(const at::Tensor& gradient)> take_;
  /// Kept alive here, because the parameter holds it only weakly.
  compat::NodePointer accumulator_;
  std::uintptr_t key_ = 0;
};

}  // namespace shardrun::zero
