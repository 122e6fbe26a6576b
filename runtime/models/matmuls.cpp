#include "runtime/models/matmuls.h"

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

at::Tensor times(const at::Tensor& left, const at::Tensor& right, ops::Transposed transposed,
                 const at::Tensor& bias, at::Tensor result) {
  if (!result.defined()) {
    result = left.new_empty({left.size(transposed.left ? 1 : 0), right.size(transposed.right ? 0 : 1)});
  }
  ops::matmul(left, right, transposed, bias, result);
  return result;
}

at::Tensor logits_of(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias) {
  return times(input, weight, {.right = true}, bias,
               ops::with_aligned_rows(input, input.size(0), weight.size(0)));
}

}  // namespace shardrun::models
