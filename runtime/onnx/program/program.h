#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/onnx/operators/operator.h"
#include "runtime/onnx/prepare/flat_graph.h"

namespace shardrun::onnx {

/// An index into Program::values.
using ValueId = int;
inline constexpr ValueId kAbsent = -1;

/// What is known of a value before anything runs.
struct Value {
  std::shared_ptr<const at::Tensor> constant;
  /// Of a constant with one element.
  std::optional<double> number;
  /// Of a constant or a parameter.
  std::optional<Shape> shape;
  bool parameter = false;
  /// It may depend on a parameter in a way that has a gradient.
  bool learned = false;
  /// It is certain to be a float.
  bool floating = false;
};

struct Instruction;

struct Block {
  std::vector<Instruction> instructions;
  std::vector<ValueId> results;
};

struct Instruction {
  /// Null for an If, whose inputs are its condition and then all that its branches read from outside.
  const Operator* op = nullptr;
  /// For the attributes.
  std::shared_ptr<const Node> node;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  /// An If's "then" and "else".
  std::vector<Block> branches;
  /// The values that nothing reads afterwards.
  std::vector<ValueId> freed;

  bool is(std::string_view name) const { return op != nullptr && op->name == name; }
  ValueId input(std::size_t index) const { return index < inputs.size() ? inputs[index] : kAbsent; }
};

/// A graph as a list of steps. It knows nothing of the device or the precision.
struct Program {
  Block body;
  std::vector<Value> values;
  std::map<std::string, ValueId> inputs;
  std::map<std::string, ValueId> parameters;
  std::int64_t opset = 0;

  ValueId add(Value value = {});
  /// The parameters' names, in the order of their first use.
  std::vector<std::string> parameter_order() const;
};

/// Numbers the values, folds constants, fuses, and computes once what several nodes would repeat. A
/// tensor with a weight link becomes its parameter.
Program compile(const FlatGraph& graph);

/// The input that pick_rows() adds.
inline constexpr const char* kPickedRows = "shardrun:rows";

/// Makes the only result, of `rank` dimensions, a matrix of the rows that kPickedRows names, in memory that
/// nothing else needs. A last linear layer is then computed for those rows alone. Probabilities are taken
/// before their softmax.
void pick_rows(Program& program, std::int64_t rank);

// The passes of compile() that have files of their own.
Program lower(const FlatGraph& graph);
void fuse(Program& program);

}  // namespace shardrun::onnx
