#include "runtime/onnx/prepare/clues.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/text.h"

namespace shardrun::onnx {

bool is_generated(std::string_view name) {
  if (name.starts_with("onnx::") || name.starts_with('/') || name.starts_with("_v_")) return true;
  // PyTorch's newer exporter names what it has folded after the operator that made it.
  const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
  return stem.empty() || stem == "val_" || stem == "t" || stem == "t_" || stem == "permute" ||
         stem == "permute_" || stem == "transpose" || stem == "transpose_";
}

std::string owner_of(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return dot == std::string_view::npos ? "" : std::string(name.substr(0, dot));
}

std::string leaf_of(std::string_view name) { return lower_case(name.substr(name.find_last_of("./") + 1)); }

std::string module_of(const Node& node) {
  if (!node.module.empty() || !node.name.starts_with('/')) return node.module;
  // As in "/encoder/layers/layers.0/dense/MatMul", where a list's name comes twice.
  std::string path;
  std::string last;
  for (std::size_t begin = 1, end = 0; (end = node.name.find('/', begin)) != std::string::npos;
       begin = end + 1) {
    const std::string part = node.name.substr(begin, end - begin);
    const bool repeats = !last.empty() && part.starts_with(last + '.');
    path += repeats ? part.substr(last.size()) : path.empty() ? part : '.' + part;
    last = part;
  }
  return path;
}

std::string usual_leaf(const Node& node, std::size_t input) {
  if (node.op == "GRU" || node.op == "LSTM" || node.op == "RNN") {
    return input == 1 ? "weight_ih" : input == 2 ? "weight_hh" : input == 3 ? "bias" : "weight";
  }
  return node.op == "Add" || input == 2 ? "bias" : "weight";
}

bool mentions(std::string_view name, std::string_view word) {
  return lower_case(name).find(word) != std::string::npos;
}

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
