#pragma once

#include <algorithm>
#include <iterator>

#include <ATen/ops/empty.h>

namespace shardrun::ops {

/// Copies a vector or a span of host values to a device. It does not wait for the device.
template <typename Values>
at::Tensor upload(const Values& values, c10::Device device) {
  using T = typename Values::value_type;
  const at::TensorOptions options(c10::CppTypeToScalarType<T>::value);
  const at::Tensor host = at::empty({std::ssize(values)}, options.pinned_memory(device.is_cuda()));
  std::ranges::copy(values, host.mutable_data_ptr<T>());
  return host.to(device, host.scalar_type(), /*non_blocking=*/true);
}

}  // namespace shardrun::ops
