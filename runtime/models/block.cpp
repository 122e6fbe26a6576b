#include "runtime/models/block.h"

#include <ATen/ops/empty.h>

namespace shardrun::models {
namespace {

template <typename T>
at::Tensor copy_to(std::span<const T> values, c10::Device device) {
  const at::Tensor host = at::empty({std::ssize(values)}, c10::CppTypeToScalarType<T>::value);
  std::ranges::copy(values, host.mutable_data_ptr<T>());
  return host.to(device, host.scalar_type(), /*non_blocking=*/true);
}

bool cpu_multiplies([[maybe_unused]] c10::ScalarType dtype) {
#ifdef __x86_64__
  // What oneDNN asks of a CPU before it takes these types.
  if (dtype == c10::kHalf) return __builtin_cpu_supports("avx512fp16");
  if (dtype == c10::kBFloat16) return __builtin_cpu_supports("avx512bw");
#endif
  return true;
}

}  // namespace

at::Tensor upload(std::span<const std::int64_t> values, c10::Device device) {
  return copy_to(values, device);
}

at::Tensor upload(std::span<const float> values, c10::Device device) { return copy_to(values, device); }

c10::ScalarType product_type(c10::Device device, c10::ScalarType dtype) {
  return device.is_cpu() && !cpu_multiplies(dtype) ? c10::kFloat : dtype;
}

}  // namespace shardrun::models
