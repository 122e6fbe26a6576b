#include "runtime/ops/upload.h"

#include <algorithm>

#include <ATen/ops/empty.h>

namespace shardrun::ops {
namespace {

template <typename T>
at::Tensor upload_values(std::span<const T> values, c10::Device device) {
  const at::Tensor host =
      at::empty({std::ssize(values)},
                at::TensorOptions(c10::CppTypeToScalarType<T>::value).pinned_memory(device.is_cuda()));
  std::ranges::copy(values, host.mutable_data_ptr<T>());
  return host.to(device, host.scalar_type(), /*non_blocking=*/true);
}

}  // namespace

at::Tensor upload(std::span<const std::int64_t> values, c10::Device device) {
  return upload_values(values, device);
}

at::Tensor upload(std::span<const float> values, c10::Device device) { return upload_values(values, device); }

}  // namespace shardrun::ops
