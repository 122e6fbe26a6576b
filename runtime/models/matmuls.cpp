#include "runtime/models/matmuls.h"

#include "runtime/ops/matmul.h"

namespace shardrun::models {
namespace {

bool cpu_multiplies([[maybe_unused]] c10::ScalarType dtype) {
#ifdef __x86_64__
  // What oneDNN asks of a CPU before it takes these types.
  if (dtype == c10::kHalf) return __builtin_cpu_supports("avx512fp16");
  if (dtype == c10::kBFloat16) return __builtin_cpu_supports("avx512bw");
#endif
  return true;
}

}  // namespace

c10::ScalarType matmul_type(c10::Device device, c10::ScalarType dtype) {
  return device.is_cpu() && !cpu_multiplies(dtype) ? c10::kFloat : dtype;
}

at::Tensor times(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias) {
  at::Tensor result = input.new_empty({input.size(0), weight.size(1)});
  ops::matmul(input, weight, {}, bias, result);
  return result;
}

at::Tensor times_transposed(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias) {
  at::Tensor result = input.new_empty({input.size(0), weight.size(0)});
  ops::matmul(input, weight, {.right = true}, bias, result);
  return result;
}

at::Tensor logits_of(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias) {
  at::Tensor result = ops::with_aligned_rows(input, input.size(0), weight.size(0));
  ops::matmul(input, weight, {.right = true}, bias, result);
  return result;
}

at::Tensor transposed_times(const at::Tensor& left, const at::Tensor& right, at::Tensor result) {
  if (!result.defined()) result = left.new_empty({left.size(1), right.size(1)});
  ops::matmul(left, right, {.left = true}, {}, result);
  return result;
}

}  // namespace shardrun::models
