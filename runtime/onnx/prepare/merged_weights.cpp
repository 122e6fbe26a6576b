// Undoes an exporter's merging of parameters that happen to be equal.

#include <algorithm>
#include <map>
#include <set>

#include "runtime/onnx/prepare/clues.h"
#include "runtime/onnx/prepare/weights.h"

namespace shardrun::onnx {
namespace {

/// The newer exporter compares no larger tensors, so those are shared by design.
constexpr std::int64_t kMaxMergedNumel = 1024;

class Separator {
 public:
  explicit Separator(Graph& graph) : graph_(graph) {
    for (const TensorPtr& tensor : graph.initializers) {
      names_.insert(tensor->name);
      if (float_type(tensor->type) && tensor->numel() > 0) floats_[tensor->name] = tensor;
    }
    for (const Node& node : graph.nodes) names_.insert(node.outputs.begin(), node.outputs.end());
  }

  /// The older exporter makes each repeat an Identity of the first, under the repeat's name.
  void replace_identities() {
    const Wiring wiring(graph_.nodes);
    std::set<std::string> replaced;
    for (const Node& node : graph_.nodes) {
      if (!is_identity(node) || !floats_.contains(node.inputs[0])) continue;
      const std::string& name = node.outputs[0];
      const std::vector<Wiring::Use>& uses = wiring.uses(name);
      if (uses.empty() || std::ranges::count(graph_.outputs, name, &ValueInfo::name) > 0) continue;
      const bool was_its_own = name.starts_with("onnx::") ? !module_of(*uses[0].node).empty()
                                                          : !is_generated(name) && !owner_of(name).empty();
      const Tensor& first = *floats_[node.inputs[0]];
      if (!was_its_own || first.shape.empty()) continue;
      if (const Sample sample(first); sample.is_binary() || sample.has_huge_value()) continue;
      add(first, name);
      replaced.insert(name);
    }
    std::erase_if(graph_.nodes,
                  [&](const Node& node) { return is_identity(node) && replaced.contains(node.outputs[0]); });
  }

  /// The newer one lets several modules read one tensor, but still lists the parameters of each.
  void split_among_modules() {
    const std::set<std::string> present = names_;
    for (Node& node : graph_.nodes) {
      for (std::size_t i = 0; i < node.inputs.size(); ++i) {
        const auto found = floats_.find(node.inputs[i]);
        const std::string own = layer_of(node) + '.' + usual_leaf(node, i);
        if (found == floats_.end() || !is_declared(found->first) || !is_declared(own) ||
            present.contains(own))
          continue;
        const Tensor& shared = *found->second;
        const bool is_operand = i == 0 && node.op != "Add" && node.op != "Mul";
        if (is_operand || shared.numel() > kMaxMergedNumel) continue;
        // Equal matrices of random numbers were tied on purpose.
        if (shared.shape.size() > 1 && !Sample(shared).is_uniform()) continue;
        if (!names_.contains(own)) add(shared, own);
        node.inputs[i] = own;
      }
    }
  }

  void restore_biases() {
    const std::set<std::string> present = names_;
    for (Node& node : graph_.nodes) {
      if (!has_weight(node) || node.inputs.size() != 2) continue;
      const Tensor& weight = *floats_[node.inputs[1]];
      const std::string name = owner_of(weight.name) + ".bias";
      if (!is_declared(name) || present.contains(name) || weight.shape.size() < 2) continue;
      const bool outputs_first = node.op == "Conv" || node.integer("transB", 0) == 1;
      const std::int64_t size = weight.shape[outputs_first ? 0 : 1];
      if (!names_.contains(name)) add(*float_tensor("", {size}, std::vector<float>(size), weight.type), name);
      node.inputs.push_back(name);
    }
  }

 private:
  static bool is_identity(const Node& node) {
    return node.op == "Identity" && node.domain.empty() && node.inputs.size() == 1 &&
           node.outputs.size() == 1;
  }

  bool is_declared(const std::string& name) const {
    const auto found = graph_.declared.find(name);
    return found != graph_.declared.end() && found->second;
  }

  bool has_weight(const Node& node) const {
    return (node.op == "Gemm" || node.op == "Conv") && node.domain.empty() && node.inputs.size() >= 2 &&
           floats_.contains(node.inputs[1]) && is_declared(node.inputs[1]);
  }

  /// A node that the exporter has rewritten no longer names its module.
  std::string layer_of(const Node& node) const {
    return node.module.empty() && has_weight(node) ? owner_of(node.inputs[1]) : node.module;
  }

  void add(const Tensor& values, const std::string& name) {
    const auto tensor = std::make_shared<Tensor>(values);
    tensor->name = name;
    graph_.initializers.push_back(floats_[name] = tensor);
    names_.insert(name);
  }

  Graph& graph_;
  std::map<std::string, TensorPtr> floats_;
  std::set<std::string> names_;
};

}  // namespace

void separate_merged_weights(Graph& graph) {
  Separator separator(graph);
  separator.replace_identities();
  if (graph.declared.empty()) return;
  separator.split_among_modules();
  separator.restore_biases();
}

}  // namespace shardrun::onnx
