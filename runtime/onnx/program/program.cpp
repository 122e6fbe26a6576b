#include "runtime/onnx/program/program.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <unordered_map>
#include <utility>

#include <fmt/ranges.h>

#include "runtime/onnx/operators/fused.h"

namespace shardrun::onnx {
namespace {

/// Drops what no result needs, and fills in what each instruction captures and frees. Returns the values that
/// the block reads from outside.
std::set<ValueId> schedule(Block& block, bool frees_outer_values = true) {
  std::set<ValueId> made;
  for (const Instruction& step : block.instructions) made.insert(step.outputs.begin(), step.outputs.end());
  std::set<ValueId> needed(block.results.begin(), block.results.end());
  const auto is_needed = [&](ValueId value) { return value != kAbsent && needed.contains(value); };
  std::vector<Instruction> kept;
  for (auto step = block.instructions.rbegin(); step != block.instructions.rend(); ++step) {
    if (std::ranges::none_of(step->outputs, is_needed)) continue;
    if (step->op == nullptr) step->inputs.resize(1);
    for (Block& branch : step->branches) {
      std::ranges::copy(schedule(branch, /*frees_outer_values=*/false), std::back_inserter(step->inputs));
    }
    step->freed.clear();
    for (const ValueId output : step->outputs) {
      if (output != kAbsent && needed.erase(output) == 0) step->freed.push_back(output);
    }
    for (const ValueId input : step->inputs) {
      const bool last = input != kAbsent && needed.insert(input).second;
      if (last && (frees_outer_values || made.contains(input))) step->freed.push_back(input);
    }
    kept.push_back(std::move(*step));
  }
  std::ranges::reverse(kept);
  block.instructions = std::move(kept);
  return needed;
}

/// Equal for two instructions that compute the same.
std::string identity_of(const Instruction& step) {
  std::string text = fmt::format("{}{}", step.op->name, step.inputs);
  for (const ValueId output : step.outputs) text += output == kAbsent ? '-' : '+';
  for (const Attribute& attribute : step.node->attributes) {
    text += fmt::format("|{}{}{}{}", attribute.name, attribute.integers, attribute.numbers, attribute.texts);
    if (const TensorPtr& tensor = attribute.tensor) {
      text += fmt::format("{} {} {}", static_cast<int>(tensor->type), tensor->offset, tensor->held);
    }
  }
  return text;
}

/// Makes the readers of a repeated instruction read the first one's outputs. `stand_ins` maps each value to
/// the one that replaces it.
void share_repeats(Block& block, const Program& program, std::vector<ValueId>& stand_ins) {
  const auto replace = [&](std::vector<ValueId>& values) {
    for (ValueId& value : values) value = value == kAbsent ? value : stand_ins[value];
  };
  const auto is_learned = [&](ValueId value) { return value != kAbsent && program.values[value].learned; };
  std::unordered_map<std::string, const Instruction*> seen;
  for (Instruction& step : block.instructions) {
    replace(step.inputs);
    for (Block& branch : step.branches) share_repeats(branch, program, stand_ins);
    // Sharing an activation would keep it alive for longer.
    if (step.op == nullptr || step.op->is(kRandom) || std::ranges::any_of(step.outputs, is_learned)) continue;
    const Instruction* first = seen.emplace(identity_of(step), &step).first->second;
    for (std::size_t i = 0; i < step.outputs.size(); ++i) {
      if (step.outputs[i] != kAbsent) stand_ins[step.outputs[i]] = first->outputs[i];
    }
  }
  replace(block.results);
}

}  // namespace

ValueId Program::add(Value value) {
  values.push_back(std::move(value));
  return static_cast<ValueId>(values.size()) - 1;
}

std::vector<std::string> Program::parameter_order() const {
  std::map<ValueId, std::string> unseen;
  for (const auto& [name, value] : parameters) unseen[value] = name;
  std::vector<std::string> order;
  for (const Instruction& step : body.instructions) {
    for (const ValueId input : step.inputs) {
      if (const auto found = unseen.extract(input)) order.push_back(found.mapped());
    }
  }
  for (const auto& [value, name] : unseen) order.push_back(name);
  return order;
}

Program compile(const FlatGraph& graph) {
  Program program = lower(graph);
  schedule(program.body);
  fuse(program);
  std::vector<ValueId> stand_ins(program.values.size());
  std::iota(stand_ins.begin(), stand_ins.end(), 0);
  share_repeats(program.body, program, stand_ins);
  schedule(program.body);
  return program;
}

void pick_rows(Program& program, std::int64_t rank) {
  std::vector<Instruction>& steps = program.body.instructions;
  ValueId& result = program.body.results.at(0);
  const auto ends_with = [&](std::string_view op) { return !steps.empty() && steps.back().is(op); };
  if (ends_with("Softmax") && rank > 1) {
    const std::int64_t axis = steps.back().node->integer("axis", program.opset < 13 ? 1 : -1);
    if (axis == -1 || axis == rank - 1) result = steps.back().inputs.at(0);
    schedule(program.body);
  }
  const ValueId rows = program.inputs[kPickedRows] = program.add();
  const ValueId picked = program.add({.learned = true});
  Instruction pick{
      find_operator(kPick), std::make_shared<Node>(Node{"Gather", {}, {"the loss's rows"}}), {}, {picked}};
  if (ends_with(kLinear) && rank > 1) {
    pick.inputs = {std::exchange(steps.back().inputs[0], picked), rows};
    Node last = *steps.back().node;
    last.attributes.push_back(integer_attribute("logits", 1));
    steps.back().node = std::make_shared<Node>(std::move(last));
    steps.insert(steps.end() - 1, std::move(pick));
  } else {
    pick.inputs = {std::exchange(result, picked), rows};
    steps.push_back(std::move(pick));
  }
  schedule(program.body);
}

}  // namespace shardrun::onnx
