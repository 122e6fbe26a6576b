// Recognises what exporters make of linear layers, normalisations, activations and attention.
//
// A pattern is matched backwards from its last instruction, and only that one is replaced, by one that
// computes the same from the pattern's inputs. The others go once nothing reads them. Constants are
// compared with the formula's, and what depends on shapes is checked by the kernel, which otherwise takes
// the plain steps.

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "runtime/onnx/operators/fused.h"
#include "runtime/onnx/program/program.h"

namespace shardrun::onnx {
namespace {

using Fused = std::optional<Instruction>;

/// One of fused.h, or of ONNX's operators, in place of `replaced`.
Instruction instruction_for(const Instruction& replaced, std::string_view op, std::vector<ValueId> inputs,
                            std::vector<Attribute> attributes = {}) {
  const Node& node = *replaced.node;
  return {find_operator(op),
          std::make_shared<Node>(Node{node.op, {}, {node.outputs.at(0)}, std::move(attributes), node.name}),
          std::move(inputs),
          {replaced.outputs.at(0)}};
}

Attribute number_attribute(std::string name, double value) {
  return {.name = std::move(name), .numbers = {static_cast<float>(value)}};
}

/// To within a few roundings of fp32.
bool is_about(std::optional<double> value, double expected) {
  return value && std::abs(*value - expected) <= 4e-7 * std::abs(expected);
}

/// A product, as its constant and its other factors.
struct Factors {
  double constant = 1;
  std::vector<ValueId> others;

  bool are(double expected, const std::vector<ValueId>& values) const {
    return is_about(constant, expected) && others == values;
  }
};

/// What is known of an attention so far, in the terms of fused.h.
struct Attending {
  std::vector<ValueId> inputs = std::vector<ValueId>(attending::kUsable + 1, kAbsent);
  std::vector<Attribute> attributes;
  double scale = 1;
};

class Fuser {
 public:
  explicit Fuser(Program& program) : program_(program), readers_(program.values.size()) {
    count(program.body);
  }

  void fuse(Block& block) {
    std::vector<Instruction> originals = std::exchange(block.instructions, {});
    // Attention adds an instruction, and makers_ must stay valid.
    block.instructions.reserve(2 * originals.size());
    for (Instruction& step : originals) {
      for (Block& branch : step.branches) fuse(branch);
      block_ = &block;
      Fused fused = step.outputs.size() == 1 ? replacement(step) : std::nullopt;
      const Instruction& added = block.instructions.emplace_back(fused ? std::move(*fused) : std::move(step));
      if (added.outputs.size() == 1) makers_[added.outputs[0]] = &added;
    }
  }

 private:
  void count(const Block& block) {
    for (const Instruction& step : block.instructions) {
      for (const ValueId input : step.inputs) {
        if (input != kAbsent) ++readers_[input];
      }
      for (const Block& branch : step.branches) count(branch);
    }
    for (const ValueId result : block.results) ++readers_[result];
  }

  Fused replacement(const Instruction& step) {
    if (step.inputs.size() != 2 || std::ranges::count(step.inputs, kAbsent) > 0) return std::nullopt;
    for (const auto pattern :
         {&Fuser::linear, &Fuser::attention, &Fuser::norm, &Fuser::affine, &Fuser::activation}) {
      if (Fused fused = (this->*pattern)(step)) return fused;
    }
    return std::nullopt;
  }

  /// The instruction that makes `value`, if it is an `op` and has no more readers than that.
  const Instruction* made_by(ValueId value, std::string_view op, int readers = 1) const {
    const auto found = makers_.find(value);
    const bool matches = found != makers_.end() && found->second->is(op) && readers_[value] <= readers;
    return matches && found->second->input(0) != kAbsent ? found->second : nullptr;
  }

  /// As made_by(), for an operator of two inputs.
  const Instruction* pair_by(ValueId value, std::string_view op) const {
    const Instruction* maker = made_by(value, op);
    return maker != nullptr && maker->inputs.size() == 2 && maker->inputs[1] != kAbsent ? maker : nullptr;
  }

  std::optional<double> scalar(ValueId value) const {
    if (value == kAbsent) return std::nullopt;
    const Value& facts = program_.values[value];
    return facts.floating && facts.shape == Shape{} ? facts.number : std::nullopt;
  }

  std::optional<double> number(ValueId value) const {
    return value == kAbsent ? std::nullopt : program_.values[value].number;
  }

  bool is_parameter(ValueId value, std::size_t rank) const {
    return program_.values[value].parameter && program_.values[value].shape->size() == rank;
  }

  /// Of `value` = c + x, x and c.
  std::pair<ValueId, std::optional<double>> offset_of(ValueId value) const {
    const Instruction* sum = pair_by(value, "Add");
    if (sum == nullptr) return {kAbsent, std::nullopt};
    const std::size_t constant = scalar(sum->inputs[0]) ? 0 : 1;
    return {sum->inputs[1 - constant], scalar(sum->inputs[constant])};
  }

  void add_factors(ValueId value, Factors& factors) const {
    const Instruction* quotient = pair_by(value, "Div");
    if (const std::optional<double> constant = scalar(value)) {
      factors.constant *= *constant;
    } else if (const Instruction* product = pair_by(value, "Mul")) {
      for (const ValueId input : product->inputs) add_factors(input, factors);
    } else if (quotient != nullptr && scalar(quotient->inputs[1])) {
      factors.constant /= *scalar(quotient->inputs[1]);
      add_factors(quotient->inputs[0], factors);
    } else {
      factors.others.push_back(value);
    }
  }

  Factors factors_of(ValueId value) const {
    Factors factors;
    add_factors(value, factors);
    return factors;
  }

  bool is_power(ValueId value, ValueId base, int exponent) const {
    const Instruction* power = pair_by(value, "Pow");
    if (power == nullptr) return factors_of(value).are(1, std::vector(exponent, base));
    const ValueId stated = power->inputs[1];
    return power->inputs[0] == base && number(stated) == exponent && program_.values[stated].shape == Shape{};
  }

  Fused linear(const Instruction& step) {
    if (step.is("MatMul")) {
      const auto turned = makers_.find(step.inputs[1]);
      const bool transposes = turned != makers_.end() && turned->second->is("Transpose") &&
                              turned->second->node->integer("perm", 1) == 1 &&
                              turned->second->input(0) != kAbsent;
      const ValueId weight = transposes ? turned->second->inputs[0] : step.inputs[1];
      if (!is_parameter(weight, 2)) return std::nullopt;
      return instruction_for(step, kLinear, {step.inputs[0], weight},
                             {integer_attribute("transposed", transposes ? 0 : 1)});
    }
    for (std::size_t side = 0; side < 2 && step.is("Add"); ++side) {
      const Instruction* matmul = pair_by(step.inputs[side], kLinear);
      const ValueId bias = step.inputs[1 - side];
      if (matmul == nullptr || !is_parameter(bias, 1)) continue;
      return instruction_for(step, kLinear, {matmul->inputs[0], matmul->inputs[1], bias},
                             matmul->node->attributes);
    }
    return std::nullopt;
  }

  /// The one axis of a mean that keeps it.
  std::optional<std::int64_t> axis_of(const Instruction* mean) const {
    if (mean == nullptr || mean->node->integer("keepdims", 1) != 1) return std::nullopt;
    if (const std::optional<double> given = number(mean->input(1))) return static_cast<std::int64_t>(*given);
    const Attribute* axes = mean->node->find("axes");
    return axes != nullptr && axes->integers.size() == 1 ? std::optional(axes->integers[0]) : std::nullopt;
  }

  /// Of `value` = 1 / x, x.
  ValueId inverted(ValueId value) const {
    if (const Instruction* reciprocal = made_by(value, "Reciprocal")) return reciprocal->inputs[0];
    const Instruction* quotient = pair_by(value, "Div");
    return quotient != nullptr && scalar(quotient->inputs[0]) == 1.0 ? quotient->inputs[1] : kAbsent;
  }

  Fused norm(const Instruction& step) {
    if (step.is("Div")) return norm_of(step, step.inputs[0], step.inputs[1]);
    if (!step.is("Mul")) return std::nullopt;
    Fused fused = norm_of(step, step.inputs[0], inverted(step.inputs[1]));
    return fused ? std::move(fused) : norm_of(step, step.inputs[1], inverted(step.inputs[0]));
  }

  /// d / sqrt(mean(d^2) + epsilon), where d may be x - mean(x).
  Fused norm_of(const Instruction& step, ValueId deviation, ValueId divisor) const {
    const Instruction* root = made_by(divisor, "Sqrt");
    if (root == nullptr) return std::nullopt;
    const auto [variance, epsilon] = offset_of(root->inputs[0]);
    const Instruction* mean_square = made_by(variance, "ReduceMean");
    const std::optional<std::int64_t> axis = axis_of(mean_square);
    if (!epsilon || !axis || !is_power(mean_square->inputs[0], deviation, 2)) return std::nullopt;
    const Instruction* difference = made_by(deviation, "Sub", 3);
    const Instruction* mean = difference != nullptr ? made_by(difference->input(1), "ReduceMean") : nullptr;
    const bool centred = axis_of(mean) == axis && mean->inputs[0] == difference->inputs[0];
    return instruction_for(step, kNorm, {centred ? difference->inputs[0] : deviation},
                           {integer_attribute("axis", *axis), integer_attribute("centred", centred ? 1 : 0),
                            number_attribute("epsilon", *epsilon)});
  }

  /// A norm's scale, and then its bias.
  Fused affine(const Instruction& step) {
    const std::size_t place = step.is("Mul") ? 1 : step.is("Add") ? 2 : 0;
    for (std::size_t side = 0; side < 2 && place > 0; ++side) {
      const Instruction* norm = made_by(step.inputs[side], kNorm);
      if (norm == nullptr || norm->inputs.size() != place || !is_parameter(step.inputs[1 - side], 1))
        continue;
      std::vector<ValueId> inputs = norm->inputs;
      inputs.push_back(step.inputs[1 - side]);
      return instruction_for(step, kNorm, std::move(inputs), norm->node->attributes);
    }
    return std::nullopt;
  }

  /// sqrt(2 / pi) (x + 0.044715 x^3).
  bool is_tanh_gelu_argument(ValueId value, ValueId x) const {
    const Factors outer = factors_of(value);
    const Instruction* sum = outer.others.size() == 1 ? pair_by(outer.others[0], "Add") : nullptr;
    if (sum == nullptr || !is_about(outer.constant, std::sqrt(2 / std::numbers::pi))) return false;
    if (std::ranges::count(sum->inputs, x) != 1) return false;
    const Factors cubic = factors_of(sum->inputs[sum->inputs[0] == x ? 1 : 0]);
    return cubic.are(0.044715, {x, x, x}) || (is_about(cubic.constant, 0.044715) &&
                                              cubic.others.size() == 1 && is_power(cubic.others[0], x, 3));
  }

  Fused activation(const Instruction& step) {
    if (!step.is("Mul")) return std::nullopt;
    Factors factors;
    for (const ValueId input : step.inputs) add_factors(input, factors);
    for (std::size_t side = 0; side < 2 && factors.others.size() == 2; ++side) {
      const ValueId x = factors.others[side];
      const ValueId gate = factors.others[1 - side];
      const Instruction* sigmoid = made_by(gate, "Sigmoid");
      if (sigmoid != nullptr && sigmoid->inputs[0] == x && factors.constant == 1)
        return instruction_for(step, "Swish", {x});
      const auto [curve, one] = offset_of(gate);
      if (one != 1.0 || factors.constant != 0.5) continue;
      const Instruction* erf = made_by(curve, "Erf");
      if (erf != nullptr && factors_of(erf->inputs[0]).are(1 / std::numbers::sqrt2, {x})) {
        return instruction_for(step, "Gelu", {x});
      }
      const Instruction* tanh = made_by(curve, "Tanh");
      if (tanh != nullptr && is_tanh_gelu_argument(tanh->inputs[0], x)) {
        return instruction_for(step, "Gelu", {x}, {{.name = "approximate", .texts = {"tanh"}}});
      }
    }
    return std::nullopt;
  }

  /// From the weights of the values back to their softmax.
  const Instruction* softmax_before(ValueId weights, Attending& found) const {
    const Instruction* dropout = made_by(weights, "Dropout");
    if (dropout != nullptr && number(dropout->input(1)) && number(dropout->input(2)) == 1.0) {
      found.attributes.push_back(number_attribute("dropout", *number(dropout->input(1))));
      weights = dropout->inputs[0];
    }
    const Instruction* choice = made_by(weights, "Where");
    if (choice == nullptr) return made_by(weights, "Softmax");
    const Instruction* test = made_by(choice->inputs[0], "IsNaN");
    const Instruction* softmax = made_by(choice->input(2), "Softmax", 2);
    const bool guards = test != nullptr && softmax != nullptr && test->inputs[0] == choice->inputs[2] &&
                        number(choice->inputs[1]) == 0.0 &&
                        program_.values[choice->inputs[1]].shape->size() <= 1 &&
                        softmax->node->integer("axis", program_.opset < 13 ? 1 : -1) == -1;
    found.attributes.push_back(integer_attribute("guarded", 1));
    return guards ? softmax : nullptr;
  }

  bool is_fixed(ValueId value) const { return value != kAbsent && !program_.values[value].learned; }

  /// From the softmax's input back through its masks and scale.
  ValueId scores_before(ValueId scores, Attending& found) const {
    using namespace attending;
    const Instruction* sum = pair_by(scores, "Add");
    if (sum != nullptr && std::ranges::any_of(sum->inputs, [&](ValueId one) { return is_fixed(one); })) {
      const std::size_t mask = is_fixed(sum->inputs[1]) ? 1 : 0;
      found.inputs[kAdded] = sum->inputs[mask];
      scores = sum->inputs[1 - mask];
    }
    const Instruction* choice = made_by(scores, "Where");
    if (choice != nullptr && choice->inputs.size() == 3 &&
        (is_fixed(choice->inputs[1]) || is_fixed(choice->inputs[2]))) {
      const bool fills_if = is_fixed(choice->inputs[1]);
      found.inputs[kCondition] = choice->inputs[0];
      found.inputs[kFill] = choice->inputs[fills_if ? 1 : 2];
      found.attributes.push_back(integer_attribute("fills_if", fills_if ? 1 : 0));
      scores = choice->inputs[fills_if ? 2 : 1];
    }
    const Instruction* scaling =
        pair_by(scores, "Div") != nullptr ? pair_by(scores, "Div") : pair_by(scores, "Mul");
    if (scaling == nullptr || !is_fixed(scaling->inputs[1])) return scores;
    found.inputs[kFactor] = scaling->inputs[1];
    found.attributes.push_back(integer_attribute("divides", scaling->is("Div") ? 1 : 0));
    return scaling->inputs[0];
  }

  ValueId unscaled(ValueId value, Attending& found) const {
    const Factors factors = factors_of(value);
    if (factors.others.size() != 1) return value;
    found.scale *= factors.constant;
    return factors.others[0];
  }

  Fused attention(const Instruction& step) {
    using namespace attending;
    Attending found;
    const Instruction* softmax = step.is("MatMul") ? softmax_before(step.inputs[0], found) : nullptr;
    const Instruction* matmul =
        softmax != nullptr ? pair_by(scores_before(softmax->inputs[0], found), "MatMul") : nullptr;
    if (matmul == nullptr) return std::nullopt;
    std::vector<ValueId>& inputs = found.inputs;
    inputs[kQuery] = unscaled(matmul->inputs[0], found);
    inputs[kTransposedKey] = unscaled(matmul->inputs[1], found);
    inputs[kValue] = step.inputs[1];
    if (inputs[kCondition] != kAbsent || inputs[kAdded] != kAbsent) {
      Instruction visibility = instruction_for(
          step, kVisibility, {inputs[kCondition], inputs[kFill], inputs[kAdded]}, found.attributes);
      visibility.outputs = {inputs[kMask] = program_.add(), inputs[kUsable] = program_.add()};
      block_->instructions.push_back(std::move(visibility));
    }
    found.attributes.push_back(number_attribute("scale", found.scale));
    found.attributes.push_back(
        integer_attribute("axis", softmax->node->integer("axis", program_.opset < 13 ? 1 : -1)));
    return instruction_for(step, kAttend, std::move(inputs), std::move(found.attributes));
  }

  Program& program_;
  std::vector<int> readers_;
  /// Of the instructions so far that have one output.
  std::map<ValueId, const Instruction*> makers_;
  Block* block_ = nullptr;
};

}  // namespace

void fuse(Program& program) { Fuser(program).fuse(program.body); }

}  // namespace shardrun::onnx
