#pragma once

#include <cstdint>
#include <functional>

#include <ATen/core/Tensor.h>

#include "runtime/compat/torch.h"

namespace shardrun::zero {

/// Takes a parameter's gradient away as soon as autograd has it, for as long as it exists.
class GradientHook {
 public:
  GradientHook(at::Tensor parameter, std::function<void(const at::Tensor& gradient)> take);
  GradientHook(const GradientHook&) = delete;
  GradientHook& operator=(const GradientHook&) = delete;
  ~GradientHook();

  /// For before a backward pass: set_(), or a passing change of type, replaces the accumulator.
  void renew();
  /// Whether the backward pass under way would show the parameter's gradient to this hook, and to nobody
  /// else.
  bool is_only_reader() const;

 private:
  void remove();

  const at::Tensor parameter_;
  const std::function<void(const at::Tensor& gradient)> take_;
  /// The parameter holds it only weakly.
  compat::NodePointer accumulator_;
  std::uintptr_t key_ = 0;
};

}  // namespace shardrun::zero
