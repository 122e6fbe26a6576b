#include "runtime/models/products.h"

#include <algorithm>

#include <ATen/ops/addmm.h>
#include <ATen/ops/linear.h>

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

bool is_native(const at::Tensor& tensor) {
  return product_type(tensor.device(), tensor.scalar_type()) == tensor.scalar_type();
}

at::Tensor wide(const at::Tensor& tensor) { return tensor.defined() ? tensor.to(c10::kFloat) : tensor; }

/// Calls `visit(first_row, rows)` over a matrix of the given size.
template <typename Visit>
void for_each_band(std::int64_t rows, std::int64_t columns, const Visit& visit) {
  const std::int64_t band = widened_rows(columns);
  for (std::int64_t first = 0; first < rows; first += band) visit(first, std::min(band, rows - first));
}

/// Calls `visit(first_row, band)` with each band of the weight in fp32.
template <typename Visit>
void for_each_wide_band(const at::Tensor& weight, const Visit& visit) {
  if (weight.size(0) <= widened_rows(weight.size(1))) return visit(0, wide(weight));
  const at::Tensor copy = weight.clone();
  for_each_band(copy.size(0), copy.size(1), [&](std::int64_t first, std::int64_t rows) {
    visit(first, wide(copy.narrow(0, first, rows)));
  });
}

}  // namespace

c10::ScalarType product_type(c10::Device device, c10::ScalarType dtype) {
  return device.is_cpu() && !cpu_multiplies(dtype) ? c10::kFloat : dtype;
}

std::int64_t widened_rows(std::int64_t columns) { return std::max<std::int64_t>((1 << 20) / columns, 64); }

at::Tensor times(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias) {
  if (is_native(input)) return bias.defined() ? at::addmm(bias, input, weight) : input.mm(weight);
  const at::Tensor sum = input.new_zeros({input.size(0), weight.size(1)}, c10::kFloat);
  for_each_wide_band(weight, [&](std::int64_t first, const at::Tensor& band) {
    sum.addmm_(wide(input.narrow(1, first, band.size(0))), band);
  });
  if (bias.defined()) sum.add_(wide(bias));
  return sum.to(input.scalar_type());
}

at::Tensor times_transposed(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias) {
  if (is_native(input)) return at::linear(input, weight, bias);
  const at::Tensor wide_input = wide(input);
  at::Tensor result = input.new_empty({input.size(0), weight.size(0)});
  at::Tensor wide_bias;
  for_each_wide_band(weight, [&](std::int64_t first, const at::Tensor& band) {
    if (first == 0) wide_bias = wide(bias);  // Not before the weight: parameters are used in their order.
    const at::Tensor part = wide_input.mm(band.t());
    if (bias.defined()) part.add_(wide_bias.narrow(0, first, band.size(0)));
    result.narrow(1, first, band.size(0)).copy_(part);
  });
  return result;
}

at::Tensor transposed_times(const at::Tensor& left, const at::Tensor& right) {
  if (is_native(left)) return left.t().mm(right);
  const at::Tensor wide_right = wide(right);
  at::Tensor result = left.new_empty({left.size(1), right.size(1)});
  for_each_band(result.size(0), result.size(1), [&](std::int64_t first, std::int64_t rows) {
    result.narrow(0, first, rows).copy_(wide(left.narrow(1, first, rows)).t().mm(wide_right));
  });
  return result;
}

}  // namespace shardrun::models
