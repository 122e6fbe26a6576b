#include "runtime/onnx/prepare/weights.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>
#include <unordered_set>

#include "runtime/onnx/operators/operator.h"
#include "runtime/onnx/prepare/clues.h"

namespace shardrun::onnx {
namespace {

using Names = std::unordered_set<std::string>;

/// What a use says about a tensor, from least to most.
enum class Role {
  /// It has no gradient.
  kSetting,
  kOther,
  /// A bias, a scale or an embedding, if the other operand is learned.
  kOperand,
  kWeight,
};

bool among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

Role role_of(const Wiring::Use& use, const Tensor& tensor) {
  const std::string& op = use.node->op;
  const std::size_t input = use.input;
  const Operator* known = find_operator(op);
  if (known == nullptr || known->is(kDiscrete) || (known->is(kHostArguments) && input > 0))
    return Role::kSetting;
  if (op.ends_with("Normalization")) return input > 2 ? Role::kSetting : Role::kWeight;
  if (among(op, {"MatMul", "Gemm", "Conv", "PRelu"})) return input > 0 ? Role::kWeight : Role::kOperand;
  if (among(op, {"GRU", "LSTM", "RNN"}))
    return (input >= 1 && input <= 3) || input == 7 ? Role::kWeight : Role::kOther;
  if (op == "Gather") return tensor.shape.size() > 1 ? Role::kWeight : Role::kOther;
  return among(op, {"Add", "Sub", "Sum", "Mul", "Einsum"}) ? Role::kOperand : Role::kOther;
}

bool is_vector(const Tensor& tensor) { return std::ranges::max(tensor.shape) == tensor.numel(); }

bool is_named_as_weight(const std::string& leaf) {
  constexpr std::array<std::string_view, 5> kWords{"weight", "bias", "gamma", "beta", "kernel"};
  return std::ranges::any_of(kWords,
                             [&](auto word) { return leaf.starts_with(word) || leaf.ends_with(word); });
}

bool is_named_as_constant(const std::string& leaf) {
  return leaf.ends_with("mask") || leaf.ends_with("_cached") || leaf.starts_with("running_") ||
         leaf.starts_with("alibi") || among(leaf, {"inv_freq", "masked_bias"});
}

/// Sines and cosines of positions: the first row is of angle 0, and the second starts with angle 1.
bool holds_sinusoids(const Tensor& tensor, const Sample& sample) {
  if (is_vector(tensor) || (sample.values()[0] != 0 && sample.values()[0] != 1)) return false;
  const double next = element_of(tensor, tensor.shape.back());
  const double rounding = element_bytes(tensor.type) > 2 ? 1e-6 : 2e-3;
  return std::abs(next - (sample.values()[0] == 0 ? std::sin(1) : std::cos(1))) < rounding;
}

class Finder {
 public:
  Finder(const FlatGraph& graph, const std::map<std::string, bool>& declared)
      : graph_(graph), declared_(declared), wiring_(graph.nodes) {}

  std::vector<std::string> among(const std::vector<std::string>& candidates) {
    std::vector<std::string> operands;
    for (const std::string& name : candidates) {
      const Role role = verdict(name);
      if (role == Role::kWeight) learned_.insert(name);
      if (role == Role::kOperand) operands.push_back(name);
    }
    spread(graph_.nodes);
    std::erase_if(operands, [&](const std::string& name) { return !meets_learned_value(name); });
    learned_.insert(operands.begin(), operands.end());
    std::vector<std::string> found = candidates;
    std::erase_if(found, [&](const std::string& name) { return !learned_.contains(name); });
    return found;
  }

 private:
  Role verdict(const std::string& name) const {
    const Tensor& tensor = *graph_.stored.at(name);
    if (!float_type(tensor.type) || tensor.numel() == 0) return Role::kSetting;
    if (const auto listed = declared_.find(name); listed != declared_.end()) {
      return listed->second ? Role::kWeight : Role::kSetting;
    }
    Role role = Role::kSetting;
    for (const Wiring::Use& use : wiring_.final_uses(name)) role = std::max(role, role_of(use, tensor));
    const std::string leaf = leaf_of(name);
    if (role == Role::kSetting || tensor.shape.empty() || is_named_as_constant(leaf)) return Role::kSetting;

    const Sample sample(tensor);
    const bool masks = sample.has_huge_value() || sample.is_binary();
    // GPT-2's causal mask is called "bias".
    if (is_named_as_weight(leaf) && !(masks && !is_vector(tensor) && leaf.ends_with("bias")))
      return Role::kWeight;
    // An LSTM's bias may start as zeros and ones.
    if (masks)
      return role == Role::kWeight && is_vector(tensor) && sample.is_binary() ? role : Role::kSetting;
    if (holds_sinusoids(tensor, sample)) return Role::kSetting;
    if (sample.is_uniform() && tensor.numel() > 1) {
      // With a list of the parameters, what is not on it was either folded from one or never one.
      const bool fresh = declared_.empty() && (sample.values()[0] == 0 || sample.values()[0] == 1);
      if (!fresh) return Role::kSetting;
    }
    if (role != Role::kOperand) return role;
    const Shape& shape = tensor.shape;
    const bool fits_scores =
        shape.size() > 2 && shape.back() == shape[shape.size() - 2] && !mentions(name, "emb");
    return tensor.numel() == 1 || fits_scores ? Role::kSetting : role;
  }

  void spread(const std::vector<Node>& nodes) {
    for (const Node& node : nodes) {
      bool learned = false;
      for (const Attribute& attribute : node.attributes) {
        if (!attribute.graph) continue;
        spread(attribute.graph->nodes);
        for (const ValueInfo& output : attribute.graph->outputs) learned |= learned_.contains(output.name);
      }
      const Operator* known = find_operator(node.op);
      if (known != nullptr && !known->is(kDiscrete)) learned |= reads_learned_value(node);
      if (learned) learned_.insert(node.outputs.begin(), node.outputs.end());
      learned_.erase("");
    }
  }

  bool reads_learned_value(const Node& node) const {
    const std::size_t count =
        node.op == "CastLike" ? std::min<std::size_t>(node.inputs.size(), 1) : node.inputs.size();
    return std::ranges::any_of(std::span(node.inputs).first(count),
                               [&](const std::string& input) { return learned_.contains(input); });
  }

  bool meets_learned_value(const std::string& name) const {
    return std::ranges::any_of(wiring_.final_uses(name),
                               [&](const Wiring::Use& use) { return reads_learned_value(*use.node); });
  }

  const FlatGraph& graph_;
  const std::map<std::string, bool>& declared_;
  Wiring wiring_;
  Names learned_;
};

}  // namespace

std::vector<std::string> find_weights(const FlatGraph& graph, const std::map<std::string, bool>& declared) {
  std::vector<std::string> found = Finder(graph, declared).among(graph.initializers);
  // Some converters keep all weights in Constant nodes.
  return found.empty() ? Finder(graph, declared).among(graph.constants) : found;
}

}  // namespace shardrun::onnx
