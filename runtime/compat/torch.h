#pragma once

#include <utility>

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/variable.h>

/// All that differs between the releases of PyTorch that we build for, 2.10 to 2.16. Each definition asks the
/// headers what they have, so none depends on a version number.
namespace shardrun::compat {

/// What holds a node of autograd: a std::shared_ptr in the oldest, a c10::intrusive_ptr in the newest.
using NodePointer = decltype(torch::autograd::impl::grad_accumulator(std::declval<const at::Tensor&>()));

/// Named dimensions exist only in the older releases.
template <typename Tensor>
bool has_names(const Tensor& tensor) {
  if constexpr (requires { tensor.has_names(); }) return tensor.has_names();
  return false;
}

}  // namespace shardrun::compat
