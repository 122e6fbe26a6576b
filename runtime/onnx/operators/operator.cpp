#include "runtime/onnx/operators/operator.h"

#include <algorithm>
#include <unordered_map>

#include "runtime/onnx/operators/fused.h"

namespace shardrun::onnx {
namespace {

std::unordered_map<std::string_view, const Operator*> all_operators() {
  std::unordered_map<std::string_view, const Operator*> result;
  for (const auto part :
       {elementwise_operators(), shape_operators(), indexing_operators(), reduction_operators(),
        layer_operators(), window_operators(), attention_operators(), recurrent_operators()}) {
    for (const Operator& one : part) result.emplace(one.name, &one);
  }
  return result;
}

}  // namespace

const Operator* find_operator(std::string_view name) {
  static const auto table = all_operators();
  const auto found = table.find(name);
  return found == table.end() ? nullptr : found->second;
}

std::vector<std::string_view> supported_operators() {
  std::vector<std::string_view> names{"Constant", "Identity", "If"};
  for (const auto& [name, one] : all_operators()) {
    if (!name.starts_with(kOwnPrefix)) names.push_back(name);
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace shardrun::onnx
