#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/checkpoint/float_types.h"

// What an ONNX file holds. A member named `rest` is the encoding of the fields that nothing here looks
// at, so that a file is written back with all that it had.

namespace shardrun::onnx {

using Shape = std::vector<std::int64_t>;

/// By ONNX's numbers. A file may have others, which are refused only if they are used.
enum class DataType {
  kUndefined = 0,
  kFloat = 1,
  kUint8 = 2,
  kInt8 = 3,
  kInt16 = 5,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kHalf = 10,
  kDouble = 11,
  kBfloat16 = 16,
};

/// 0 for a type that is not supported.
std::int64_t element_bytes(DataType type);
std::optional<checkpoint::FloatType> float_type(DataType type);
std::string name_of(DataType type);

/// Says that a tensor's values are a parameter's.
struct WeightLink {
  std::string parameter;
  /// The tensor is the transpose of that matrix. Otherwise it has the same elements, in any shape.
  bool transposed = false;

  // No file records these.
  /// The parameter has this tensor's shape and first values.
  bool primary = false;
  /// Whether the Trainer's optimizer would apply weight decay to it.
  bool decays = false;
  /// The other names that the parameter and its copies go by.
  std::vector<std::string> aliases;
  /// For an embedding, the row that gets no gradient from being looked up.
  std::optional<std::int64_t> padding_row;
};

struct Tensor {
  std::string name;
  DataType type = DataType::kUndefined;
  Shape shape;
  /// The little-endian elements, unless they are at `offset` in `file`. For a type that is not supported,
  /// this is the tensor's whole encoding.
  std::string held;
  std::filesystem::path file;
  std::int64_t offset = 0;
  bool external = false;
  std::optional<WeightLink> weight;

  std::int64_t numel() const;
  std::int64_t bytes() const { return numel() * element_bytes(type); }
  void read_bytes(std::int64_t begin, std::span<std::byte> out) const;
  /// Of a tensor of any float type.
  void read_floats(std::int64_t begin, std::span<float> out) const;
};

using TensorPtr = std::shared_ptr<Tensor>;

TensorPtr float_tensor(std::string name, Shape shape, std::span<const float> values, DataType type);
TensorPtr integer_tensor(std::string name, Shape shape, std::span<const std::int64_t> values);

struct Graph;

struct Attribute {
  std::string name;
  /// In a function: the caller's attribute that this one stands for.
  std::string reference;
  /// A single value is a list of one.
  std::vector<std::int64_t> integers;
  std::vector<float> numbers;
  std::vector<std::string> texts;
  TensorPtr tensor;
  std::shared_ptr<Graph> graph;
  /// All fields but the name, the tensor and the graph.
  std::string encoded;
};

Attribute integer_attribute(std::string name, std::int64_t value);
Attribute integers_attribute(std::string name, const std::vector<std::int64_t>& values);

struct Node {
  std::string op;
  /// An empty name leaves an optional one out.
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<Attribute> attributes;
  std::string name;
  /// Empty for ONNX's own.
  std::string domain;
  std::string overload;
  /// The path of the PyTorch module that it came from, where the exporter recorded one.
  std::string module;
  std::string rest;

  /// Null if it is absent.
  const Attribute* find(std::string_view attribute) const;
  /// The value of an integer attribute, or `fallback` if it is absent.
  std::int64_t integer(std::string_view attribute, std::int64_t fallback) const;
  /// For messages.
  std::string title() const;
};

struct Dimension {
  /// Unset if it may vary.
  std::optional<std::int64_t> size;
  std::string name;
};

struct ValueInfo {
  std::string name;
  DataType type = DataType::kUndefined;
  std::optional<std::vector<Dimension>> shape;
  std::string encoded;
};

ValueInfo value_info(const std::string& name, DataType type, const std::vector<Dimension>& shape);

struct Graph {
  std::vector<Node> nodes;
  std::vector<TensorPtr> initializers;
  std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> outputs;
  std::vector<ValueInfo> values;
  /// Where the exporter recorded them: the module's tensors, and whether each is a parameter.
  std::map<std::string, bool> declared;
  std::string rest;
};

struct Function {
  std::string name;
  std::string domain;
  std::string overload;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<Attribute> defaults;
  std::vector<Node> nodes;
  /// All fields but the nodes.
  std::string rest;
};

struct Document {
  Graph graph;
  std::vector<Function> functions;
  /// The version of ONNX's own operators.
  std::int64_t opset = 0;
  std::string rest;
};

}  // namespace shardrun::onnx
