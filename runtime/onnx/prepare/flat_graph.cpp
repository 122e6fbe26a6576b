#include "runtime/onnx/prepare/flat_graph.h"

#include <algorithm>
#include <set>
#include <unordered_set>
#include <utility>

#include <fmt/ranges.h>

#include "runtime/base/error.h"
#include "runtime/onnx/operators/fused.h"
#include "runtime/onnx/operators/operator.h"

namespace shardrun::onnx {
namespace {

using Names = std::unordered_set<std::string>;

constexpr std::int64_t kOldestOpset = 7;

/// The names and attributes in reach within one graph, branch or call of a function.
struct Scope {
  const Scope* outer = nullptr;
  /// What a reference to an attribute finds.
  std::vector<Attribute> attributes;
  std::unordered_map<std::string, std::string> names;

  const std::string* find(const std::string& name) const {
    const auto found = names.find(name);
    return found != names.end() ? &found->second : outer != nullptr ? outer->find(name) : nullptr;
  }
};

TensorPtr tensor_of_constant(const Node& node) {
  const Attribute none;
  const Attribute& value = node.attributes.empty() ? none : node.attributes[0];
  const auto shape = [&](std::int64_t count) { return value.name.ends_with('s') ? Shape{count} : Shape{}; };
  if (value.tensor) return value.tensor;
  if (value.name == "value_ints" || (value.name == "value_int" && value.integers.size() == 1)) {
    return integer_tensor("", shape(std::ssize(value.integers)), value.integers);
  }
  if (value.name == "value_floats" || (value.name == "value_float" && value.numbers.size() == 1)) {
    return float_tensor("", shape(std::ssize(value.numbers)), value.numbers, DataType::kFloat);
  }
  return std::make_shared<Tensor>(Tensor{.type = DataType::kUndefined});
}

/// The reader has checked that the calls of functions end.
class Flattener {
 public:
  explicit Flattener(const Document& document) : document_(document) {}

  FlatGraph run(const std::vector<std::string>& wanted) {
    Scope scope;
    store_initializers(document_.graph, scope);
    for (const ValueInfo& input : document_.graph.inputs) {
      if (!scope.names.contains(input.name)) flat_.inputs.push_back(define(input.name, scope));
    }
    add_nodes(document_.graph.nodes, scope, flat_.nodes);
    for (const std::string& name : wanted) {
      if (flat_.outputs.emplace_back(resolve(name, scope, "the output")).empty())
        throw InputError("an output has no name");
    }
    flat_.opset = document_.opset;
    return std::move(flat_);
  }

 private:
  std::string define(const std::string& name, Scope& scope) {
    if (name.empty()) return name;
    std::string unique = name;
    if (!taken_.insert(unique).second) taken_.insert(unique += fmt::format("#{}", taken_.size()));
    return scope.names[name] = unique;
  }

  static std::string resolve(const std::string& name, const Scope& scope, const std::string& reader) {
    if (name.empty()) return name;
    if (const std::string* found = scope.find(name)) return *found;
    throw InputError("{} needs the value {}, which nothing before it makes", reader, name);
  }

  void store_initializers(const Graph& graph, Scope& scope) {
    for (const TensorPtr& tensor : graph.initializers) {
      flat_.stored[flat_.initializers.emplace_back(define(tensor->name, scope))] = tensor;
    }
  }

  void add_nodes(const std::vector<Node>& nodes, Scope& scope, std::vector<Node>& into) {
    for (const Node& original : nodes) {
      Node node = bound(original, scope);
      const bool single = node.domain.empty() && node.outputs.size() == 1;
      if (single && node.op == "Identity" && node.inputs.size() == 1) {
        scope.names[node.outputs[0]] = node.inputs[0];
      } else if (single && node.op == "Constant") {
        const std::string name = define(node.outputs[0], scope);
        flat_.stored[name] = tensor_of_constant(node);
        if (!node.attributes.empty() && node.attributes[0].tensor) flat_.constants.push_back(name);
      } else if (const Function* function = function_of(node)) {
        add_call(*function, node, scope, into);
      } else {
        add_node(std::move(node), scope, into);
      }
    }
  }

  /// With its inputs, and its references to attributes, resolved.
  Node bound(const Node& original, const Scope& scope) {
    Node node{original.op,   original.inputs, original.outputs,  {},
              original.name, original.domain, original.overload, original.module};
    for (std::string& input : node.inputs) {
      const std::string* found = scope.find(input);
      input = found != nullptr ? *found : resolve(input, scope, node.title());
    }
    for (const Attribute& attribute : original.attributes) {
      const auto given = std::ranges::find(scope.attributes, attribute.reference, &Attribute::name);
      if (attribute.reference.empty()) {
        node.attributes.push_back(attribute);
        if (attribute.graph) node.attributes.back().graph = branch(*attribute.graph, scope);
      } else if (given != scope.attributes.end()) {
        node.attributes.emplace_back(*given).name = attribute.name;
      }
    }
    return node;
  }

  std::shared_ptr<Graph> branch(const Graph& graph, const Scope& outer) {
    Scope scope{&outer, outer.attributes};
    auto result = std::make_shared<Graph>();
    store_initializers(graph, scope);
    for (const ValueInfo& input : graph.inputs) define(input.name, scope);
    add_nodes(graph.nodes, scope, result->nodes);
    for (const ValueInfo& output : graph.outputs)
      result->outputs.push_back({resolve(output.name, scope, "a branch")});
    return result;
  }

  const Function* function_of(const Node& node) const {
    const auto found = std::ranges::find_if(document_.functions, [&](const Function& function) {
      return function.name == node.op && function.domain == node.domain && function.overload == node.overload;
    });
    return found == document_.functions.end() ? nullptr : &*found;
  }

  void add_call(const Function& function, const Node& call, Scope& outer, std::vector<Node>& into) {
    if (call.inputs.size() > function.inputs.size() || call.outputs.size() > function.outputs.size()) {
      throw InputError("{} has more inputs or outputs than its function", call.title());
    }
    Scope scope{nullptr, call.attributes};
    scope.attributes.insert(scope.attributes.end(), function.defaults.begin(), function.defaults.end());
    for (std::size_t i = 0; i < function.inputs.size(); ++i) {
      scope.names[function.inputs[i]] = i < call.inputs.size() ? call.inputs[i] : "";
    }
    add_nodes(function.nodes, scope, into);
    for (std::size_t i = 0; i < call.outputs.size(); ++i) {
      if (!call.outputs[i].empty())
        outer.names[call.outputs[i]] = resolve(function.outputs[i], scope, call.title());
    }
  }

  void add_node(Node node, Scope& scope, std::vector<Node>& into) {
    if (!node.domain.empty() || node.op.starts_with(kOwnPrefix)) node.op = node.domain + "." + node.op;
    for (std::string& output : node.outputs) output = define(output, scope);
    if (node.op == "SplitToSequence" && !node.outputs.empty()) splits_[node.outputs[0]] = node;
    if (node.op == "SequenceAt" && node.inputs.size() == 2 && splits_.contains(node.inputs[0])) {
      Node split = splits_[node.inputs[0]];
      split.inputs.resize(2);
      node.op = kSplitAt;
      node.inputs = {split.inputs[0], split.inputs[1], node.inputs[1]};
      node.attributes = split.attributes;
    }
    into.push_back(std::move(node));
  }

  const Document& document_;
  FlatGraph flat_;
  Names taken_;
  std::unordered_map<std::string, Node> splits_;
};

/// Drops the nodes that nothing in `needed` depends on, and adds the others' inputs to it.
void prune(std::vector<Node>& nodes, Names& needed) {
  std::vector<Node> kept;
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if (std::ranges::none_of(node->outputs, [&](const std::string& name) { return needed.contains(name); }))
      continue;
    for (const Attribute& attribute : node->attributes) {
      if (!attribute.graph) continue;
      for (const ValueInfo& output : attribute.graph->outputs) needed.insert(output.name);
      prune(attribute.graph->nodes, needed);
    }
    // Exporters name the mask whether or not anything reads it.
    if (node->op == "Dropout" && node->outputs.size() == 2 && !needed.contains(node->outputs[1]))
      node->outputs.pop_back();
    needed.insert(node->inputs.begin(), node->inputs.end());
    needed.erase("");
    kept.push_back(std::move(*node));
  }
  std::ranges::reverse(kept);
  nodes = std::move(kept);
}

struct Missing {
  std::set<std::string> operators;
  std::set<std::string> types;

  void check(DataType type) {
    if (element_bytes(type) == 0) types.insert(name_of(type));
  }

  void check(const std::vector<Node>& nodes) {
    for (const Node& node : nodes) {
      if (node.op != "If" && find_operator(node.op) == nullptr) operators.insert(node.op);
      for (const Attribute& attribute : node.attributes) {
        if (attribute.graph) check(attribute.graph->nodes);
        if (attribute.tensor) check(attribute.tensor->type);
        if (node.op == "Cast" && attribute.name == "to" && !attribute.integers.empty()) {
          check(static_cast<DataType>(attribute.integers[0]));
        }
      }
    }
  }
};

void check_supported(const Document& document, const FlatGraph& flat) {
  Missing missing;
  missing.check(flat.nodes);
  for (const auto& [name, tensor] : flat.stored) missing.check(tensor->type);
  for (const ValueInfo& input : document.graph.inputs) {
    if (std::ranges::count(flat.inputs, input.name) > 0) missing.check(input.type);
  }
  std::vector<std::string> lists;
  if (!missing.operators.empty())
    lists.push_back(fmt::format("the operators {}", fmt::join(missing.operators, ", ")));
  if (!missing.types.empty()) lists.push_back(fmt::format("the types {}", fmt::join(missing.types, ", ")));
  if (flat.opset < kOldestOpset) lists.push_back(fmt::format("opset {}", flat.opset));
  if (lists.empty()) return;
  throw InputError(
      "it uses what shardrun does not support: {}. Export it again without quantization or a runtime's own "
      "operators; docs/onnx.md lists those that are supported",
      fmt::join(lists, "; "));
}

bool only_moves(const Wiring::Use& use) {
  const std::string& op = use.node->op;
  const Operator* known = find_operator(op);
  const bool moves = op == "Identity" || op == "Cast" || op == "CastLike" || op == "Dropout" ||
                     (known != nullptr && known->is(kMoves));
  return moves && (use.input == 0 || op == "Concat");
}

}  // namespace

FlatGraph flatten(const Document& document, const std::vector<std::string>& wanted) {
  FlatGraph flat = Flattener(document).run(wanted);
  Names needed(flat.outputs.begin(), flat.outputs.end());
  prune(flat.nodes, needed);
  std::erase_if(flat.stored, [&](const auto& entry) { return !needed.contains(entry.first); });
  for (std::vector<std::string>* names : {&flat.initializers, &flat.constants, &flat.inputs}) {
    std::erase_if(*names, [&](const std::string& name) { return !needed.contains(name); });
  }
  check_supported(document, flat);
  return flat;
}

void Wiring::add(const std::vector<Node>& nodes) {
  for (const Node& node : nodes) {
    for (std::size_t i = 0; i < node.inputs.size(); ++i) uses_[node.inputs[i]].push_back({&node, i});
    for (const std::string& output : node.outputs) makers_[output] = &node;
    for (const Attribute& attribute : node.attributes) {
      if (attribute.graph) add(attribute.graph->nodes);
    }
  }
  uses_.erase("");
  makers_.erase("");
}

const Node* Wiring::maker(const std::string& value) const {
  const auto found = makers_.find(value);
  return found == makers_.end() ? nullptr : found->second;
}

const std::vector<Wiring::Use>& Wiring::uses(const std::string& value) const {
  static const std::vector<Use> none;
  const auto found = uses_.find(value);
  return found == uses_.end() ? none : found->second;
}

std::vector<Wiring::Use> Wiring::final_uses(const std::string& value) const {
  std::vector<Use> result;
  std::vector<std::string> values{value};
  std::unordered_set<const Node*> seen;
  for (std::size_t i = 0; i < values.size(); ++i) {
    for (const Use& use : uses(values[i])) {
      if (!only_moves(use)) {
        result.push_back(use);
      } else if (seen.insert(use.node).second) {
        values.insert(values.end(), use.node->outputs.begin(), use.node->outputs.end());
      }
    }
  }
  return result;
}

}  // namespace shardrun::onnx
