// Names the parameters, and finds the weights that are copies of one another.

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "runtime/base/seeds.h"
#include "runtime/onnx/prepare/clues.h"
#include "runtime/onnx/prepare/weights.h"

namespace shardrun::onnx {
namespace {

struct Weight {
  Tensor* tensor = nullptr;
  /// The module that it belongs to, if that is known.
  std::string module;
  /// What its parameter would be called.
  std::string name;
  bool generated = false;
  bool is_embedding = false;
};

/// Tensors that were trained apart differ nearly everywhere, so a sample tells.
bool have_same_elements(const Tensor& copy, const Tensor& original, bool transposed) {
  constexpr std::int64_t kSamples = 256;
  const Shape& shape = copy.shape;
  if (transposed ? shape.size() != 2 || original.shape != Shape{shape[1], shape[0]} : shape != original.shape)
    return false;
  for (std::int64_t sample = 0; sample < kSamples; ++sample) {
    const auto i = static_cast<std::int64_t>(mix(sample) % copy.numel());
    const std::int64_t there = transposed ? i % shape[1] * shape[0] + i / shape[1] : i;
    if (element_of(copy, i) != element_of(original, there)) return false;
  }
  return true;
}

/// The older exporter calls the later runs of a module "dense_1", "dense_2" and so on.
bool is_same_module(const std::string& later, const std::string& first) {
  if (first.empty()) return false;
  std::size_t matched = 0;
  for (std::size_t i = 0; i < later.size();) {
    if (matched < first.size() && later[i] == first[matched]) {
      ++i, ++matched;
      continue;
    }
    const std::size_t end = std::min(later.find_first_not_of("0123456789", i + 1), later.size());
    if (later[i] != '_' || end == i + 1) return false;
    i = end;
  }
  return matched == first.size();
}

/// A linear layer's weight loses its name when it is transposed, and its bias does not.
std::string owner_of_bias(const Node& matmul, const FlatGraph& graph, const Wiring& wiring) {
  if (matmul.op != "MatMul") return "";
  for (const Wiring::Use& use : wiring.uses(matmul.outputs[0])) {
    if (use.node->op != "Add" || use.node->inputs.size() != 2) continue;
    const std::string& other = use.node->inputs[1 - use.input];
    if (graph.stored.contains(other) && other.ends_with(".bias")) return owner_of(other);
  }
  return "";
}

Weight describe(const std::string& name, const FlatGraph& graph, const Wiring& wiring) {
  Weight weight{graph.stored.at(name).get(), owner_of(name), name, is_generated(name)};
  const std::vector<Wiring::Use> uses = wiring.final_uses(name);
  weight.is_embedding =
      std::ranges::any_of(uses, [](const Wiring::Use& use) { return use.node->op == "Gather"; });
  if (!weight.generated) return weight;
  weight.module.clear();
  const auto use = std::ranges::find_if(uses, [](const Wiring::Use& one) { return one.node->op != "Shape"; });
  if (use == uses.end()) return weight;
  weight.module = owner_of_bias(*use->node, graph, wiring);
  if (weight.module.empty()) weight.module = module_of(*use->node);
  if (!weight.module.empty()) weight.name = weight.module + '.' + usual_leaf(*use->node, use->input);
  return weight;
}

bool tie_to_original(const Weight& copy, const std::vector<const Weight*>& candidates, bool tie_embeddings) {
  if (candidates.empty() || Sample(*copy.tensor).is_uniform()) return false;
  for (const Weight* original : candidates) {
    // Layers that were cloned from one are equal too, and yet separate.
    const bool related = is_same_module(copy.module, original->module) ||
                         (tie_embeddings && original->is_embedding && !copy.is_embedding);
    for (const bool transposed : {false, true}) {
      if (!related || !have_same_elements(*copy.tensor, *original->tensor, transposed)) continue;
      copy.tensor->weight = {.parameter = original->tensor->weight->parameter, .transposed = transposed};
      original->tensor->weight->aliases.insert(original->tensor->weight->aliases.end(),
                                               {copy.name, copy.tensor->name});
      return true;
    }
  }
  return false;
}

void add_parameter(const Weight& weight, const Wiring& wiring, std::set<std::string>& taken) {
  std::string name = weight.name;
  for (int repeat = 1; !taken.insert(name).second; ++repeat) name = fmt::format("{}_{}", weight.name, repeat);
  Tensor& tensor = *weight.tensor;
  const bool used_as_bias = std::ranges::any_of(wiring.uses(tensor.name), [](const Wiring::Use& use) {
    return usual_leaf(*use.node, use.input) == "bias" && use.input > 1;
  });
  const bool is_matrix = tensor.shape.size() > 1 && !mentions(leaf_of(name), "bias") && !used_as_bias;
  tensor.weight = {.parameter = name, .primary = true, .decays = is_matrix, .aliases = {tensor.name}};
}

}  // namespace

void link_weights(const FlatGraph& graph, const std::vector<std::string>& names, bool tie_embeddings) {
  const Wiring wiring(graph.nodes);
  std::vector<Weight> weights;
  weights.reserve(names.size());
  for (const std::string& name : names) weights.push_back(describe(name, graph, wiring));
  // A copy can then always find its original among those before it.
  std::ranges::stable_sort(weights, {},
                           [](const Weight& one) { return std::pair(one.generated, !one.is_embedding); });
  std::map<std::string, std::vector<const Weight*>> originals;
  std::set<std::string> taken;
  for (const Weight& weight : weights) {
    // A function's constant is here once for each call.
    if (weight.tensor->weight) continue;
    // Transposing leaves the last element where it is.
    const std::int64_t numel = weight.tensor->numel();
    const std::string key = fmt::format("{} {}", numel, element_of(*weight.tensor, numel - 1));
    if (weight.generated && tie_to_original(weight, originals[key], tie_embeddings)) continue;
    add_parameter(weight, wiring, taken);
    originals[key].push_back(&weight);
  }
}

}  // namespace shardrun::onnx
