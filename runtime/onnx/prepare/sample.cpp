#include "runtime/onnx/prepare/sample.h"

#include <algorithm>
#include <cmath>

namespace shardrun::onnx {

Sample::Sample(const Tensor& tensor) {
  constexpr std::int64_t kRun = 1024;
  const std::int64_t spare = tensor.numel() - kRun;
  values_.resize(std::min(tensor.numel(), 3 * kRun));
  if (std::ssize(values_) == tensor.numel()) {
    tensor.read_floats(0, values_);
    return;
  }
  for (std::int64_t run = 0; run < 3; ++run) {
    tensor.read_floats(spare * run / 2, std::span(values_).subspan(run * kRun, kRun));
  }
}

bool Sample::is_uniform() const { return std::ranges::count(values_, values_[0]) == std::ssize(values_); }

bool Sample::is_binary() const {
  return !is_uniform() && std::ranges::all_of(values_, [](float value) { return value == 0 || value == 1; });
}

bool Sample::has_huge_value() const {
  return std::ranges::any_of(values_, [](float value) { return std::abs(value) > 9e3; });
}

float element_of(const Tensor& tensor, std::int64_t index) {
  float value = 0;
  tensor.read_floats(index, std::span(&value, 1));
  return value;
}

}  // namespace shardrun::onnx
