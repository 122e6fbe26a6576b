// From names to numbered values. What depends on constants alone is computed here, once.

#include <algorithm>
#include <unordered_map>
#include <utility>

#include <c10/core/GradMode.h>
#include <fmt/ranges.h>

#include "runtime/onnx/operators/call.h"
#include "runtime/onnx/program/program.h"

namespace shardrun::onnx {
namespace {

/// Constants of up to this many elements are one value when they are equal.
constexpr std::int64_t kMaxSharedNumel = 8;

class Lowering {
 public:
  explicit Lowering(const FlatGraph& graph) : graph_(graph) {
    program_.opset = graph.opset;
    for (const std::string& name : graph.inputs) ids_[name] = program_.inputs[name] = program_.add();
    for (const auto& [name, tensor] : graph.stored) {
      const std::optional<WeightLink>& link = tensor->weight;
      if (link && link->primary && !program_.parameters.contains(link->parameter)) {
        program_.parameters[link->parameter] =
            program_.add({.shape = tensor->shape, .parameter = true, .learned = true, .floating = true});
      }
    }
  }

  Program run() {
    add_nodes(graph_.nodes, program_.body);
    for (const std::string& name : graph_.outputs) program_.body.results.push_back(id_of(name));
    return std::move(program_);
  }

 private:
  const Value& facts(ValueId id) const {
    static const Value absent;
    return id == kAbsent ? absent : program_.values[id];
  }

  ValueId add_constant(const at::Tensor& tensor) {
    std::string key;
    if (tensor.numel() <= kMaxSharedNumel) {
      const at::Tensor dense = tensor.contiguous();
      key = fmt::format("{}{}", static_cast<int>(dense.scalar_type()), dense.sizes().vec());
      if (dense.numel() > 0) key.append(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
      if (const auto found = small_constants_.find(key); found != small_constants_.end())
        return found->second;
    }
    const ValueId id =
        program_.add({.constant = std::make_shared<const at::Tensor>(tensor),
                      .number = tensor.numel() == 1 ? std::optional(tensor.item<double>()) : std::nullopt,
                      .shape = tensor.sizes().vec(),
                      .floating = tensor.is_floating_point()});
    if (!key.empty()) small_constants_[key] = id;
    return id;
  }

  ValueId id_of(const std::string& name) {
    if (name.empty()) return kAbsent;
    if (const auto found = ids_.find(name); found != ids_.end()) return found->second;
    const Tensor& tensor = *graph_.stored.at(name);
    return ids_[name] = tensor.weight ? view_of_parameter(name, tensor) : add_constant(load(tensor));
  }

  /// The instruction goes in the outermost block, where every later reader sees it.
  ValueId view_of_parameter(const std::string& name, const Tensor& tensor) {
    const ValueId parameter = program_.parameters.at(tensor.weight->parameter);
    const bool transposed = tensor.weight->transposed;
    if (!transposed && facts(parameter).shape == tensor.shape) return parameter;
    const auto node = std::make_shared<Node>(Node{transposed ? "Transpose" : "Reshape", {}, {name}});
    Instruction view{
        find_operator(node->op), node, {parameter}, {program_.add({.learned = true, .floating = true})}};
    if (!transposed) view.inputs.push_back(add_constant(host_tensor(tensor.shape)));
    return program_.body.instructions.emplace_back(std::move(view)).outputs[0];
  }

  void add_nodes(const std::vector<Node>& nodes, Block& block) {
    for (const Node& node : nodes) {
      Instruction step{find_operator(node.op)};
      for (const std::string& input : node.inputs) step.inputs.push_back(id_of(input));
      if (step.op == nullptr) {
        add_if(node, std::move(step), block);
      } else if (changes_nothing(node, step)) {
        ids_[node.outputs[0]] = step.inputs[0];
      } else if (!fold(node, step)) {
        add_instruction(node, std::move(step), block);
      }
    }
  }

  /// See Note [One precision policy].
  bool changes_nothing(const Node& node, const Instruction& step) const {
    if (step.input(0) == kAbsent) return false;
    if (node.op == "Dropout") {
      const bool idle = step.input(2) == kAbsent || facts(step.input(2)).number == 0.0 ||
                        facts(step.input(1)).number == 0.0;
      return idle && node.outputs.size() == 1;
    }
    return casts_to_float(node, step) && facts(step.input(0)).floating;
  }

  bool casts_to_float(const Node& node, const Instruction& step) const {
    if (node.op == "CastLike") return facts(step.input(1)).floating;
    return node.op == "Cast" && float_type(static_cast<DataType>(node.integer("to", 0)));
  }

  bool fold(const Node& node, const Instruction& step) {
    const bool sized = (node.op == "Shape" || node.op == "Size") && facts(step.input(0)).parameter;
    const bool cast = node.op == "CastLike" && facts(step.input(0)).constant && facts(step.input(1)).floating;
    const auto known = [&](ValueId id) { return id == kAbsent || facts(id).constant; };
    if (step.op->is(kRandom) || !(sized || cast || std::ranges::all_of(step.inputs, known))) return false;
    Call call{node, graph_.opset};
    for (const ValueId id : step.inputs) {
      call.inputs.push_back(id == kAbsent        ? at::Tensor()
                            : facts(id).constant ? *facts(id).constant
                                                 : stand_in(facts(id)));
    }
    Tensors results;
    try {
      results = invoke(*step.op, call);
    } catch (const std::exception&) {
      return false;  // It may be in a branch that is never taken. If it runs, it fails by name.
    }
    for (std::size_t i = 0; i < node.outputs.size(); ++i) {
      if (call.wants(i)) ids_[node.outputs[i]] = add_constant(results[i]);
    }
    return true;
  }

  /// A float of the value's shape, where that is known.
  static at::Tensor stand_in(const Value& value) {
    return host_tensor({0}).to(c10::kFloat).squeeze().expand(value.shape.value_or(Shape{}));
  }

  void add_instruction(const Node& node, Instruction step, Block& block) {
    const bool discrete = step.op->is(kDiscrete);
    const auto any = [&](bool Value::* fact) {
      return !discrete && std::ranges::any_of(step.inputs, [&](ValueId id) { return facts(id).*fact; });
    };
    // These give a type that their first input does not decide.
    const bool retypes = node.op.starts_with("Cast") || node.op == "OneHot";
    const bool has_one_type =
        node.op == "Where" || node.op == "Add" || node.op == "Mul" || node.op == "MatMul";
    const bool floating = casts_to_float(node, step) || (has_one_type && any(&Value::floating)) ||
                          (!discrete && !retypes && facts(step.input(0)).floating);
    const bool learned = node.op == "CastLike" ? facts(step.input(0)).learned : any(&Value::learned);
    auto own = std::make_shared<Node>(node);
    if (node.op == "Gather" && facts(step.input(0)).parameter && graph_.stored.contains(node.inputs[0])) {
      const std::optional<std::int64_t> row = graph_.stored.at(node.inputs[0])->weight->padding_row;
      if (row) own->attributes.push_back(integer_attribute("padding_row", *row));
    }
    step.node = std::move(own);
    for (const std::string& output : node.outputs) {
      const Value value{.learned = learned, .floating = floating && step.outputs.empty()};
      step.outputs.push_back(output.empty() ? kAbsent : ids_[output] = program_.add(value));
    }
    block.instructions.push_back(std::move(step));
  }

  std::vector<ValueId> add_branch(const Node& node, const char* name, Block& block) {
    const Attribute* branch = node.find(name);
    if (branch == nullptr || !branch->graph || branch->graph->outputs.size() != node.outputs.size()) {
      throw InputError("{} has no {} that gives its {} outputs", node.title(), name, node.outputs.size());
    }
    add_nodes(branch->graph->nodes, block);
    std::vector<ValueId> results;
    for (const ValueInfo& output : branch->graph->outputs) results.push_back(id_of(output.name));
    if (std::ranges::count(results, kAbsent) > 0)
      throw InputError("{} has an output with no name", node.title());
    return results;
  }

  void add_if(const Node& node, Instruction step, Block& block) {
    if (step.input(0) == kAbsent) throw InputError("{} has no condition", node.title());
    if (const std::optional<double> condition = facts(step.inputs[0]).number) {
      const std::vector<ValueId> results =
          add_branch(node, *condition != 0 ? "then_branch" : "else_branch", block);
      for (std::size_t i = 0; i < results.size(); ++i) ids_[node.outputs[i]] = results[i];
      return;
    }
    for (const char* name : {"then_branch", "else_branch"}) {
      Block branch;
      branch.results = add_branch(node, name, branch);
      step.branches.push_back(std::move(branch));
    }
    for (std::size_t i = 0; i < node.outputs.size(); ++i) {
      const Value& first = facts(step.branches[0].results[i]);
      const Value& second = facts(step.branches[1].results[i]);
      const Value value{.learned = first.learned || second.learned,
                        .floating = first.floating || second.floating};
      step.outputs.push_back(ids_[node.outputs[i]] = program_.add(value));
    }
    step.node = std::make_shared<Node>(Node{.op = node.op, .outputs = node.outputs, .name = node.name});
    block.instructions.push_back(std::move(step));
  }

  const FlatGraph& graph_;
  Program program_;
  std::unordered_map<std::string, ValueId> ids_;
  std::unordered_map<std::string, ValueId> small_constants_;
};

}  // namespace

Program lower(const FlatGraph& graph) {
  const c10::NoGradGuard no_grad;
  return Lowering(graph).run();
}

}  // namespace shardrun::onnx
