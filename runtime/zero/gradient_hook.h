#pragma once

#include <functional>

#include <ATen/core/Tensor.h>

namespace shardrun::zero {

/// Takes a parameter's gradient away as soon as autograd has it, for as long as it exists.
class GradientHook {
 public:
  GradientHook(const at::Tensor& parameter, std::function<void(const at::Tensor& gradient)> take);
  GradientHook(const GradientHook&) = delete;
  GradientHook& operator=(const GradientHook&) = delete;
  ~GradientHook();

 private:
  std::function<void()> remove_;
};

}  // namespace shardrun::zero
