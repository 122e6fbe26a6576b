#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/onnx/file/document.h"

// What exporters' names, and a few of a tensor's values, say about the model that a graph came from.

namespace shardrun::onnx {

/// Whether an exporter made the name up, as with "onnx::MatMul_375" or "1203", but not
/// "encoder.dense.weight".
bool is_generated(std::string_view name);

/// These two split "encoder.dense.weight" into "encoder.dense" and "weight". The second is in lower case.
std::string owner_of(std::string_view name);
std::string leaf_of(std::string_view name);

/// The dotted path of the module that a node came from; empty if the exporter left no trace of it.
std::string module_of(const Node& node);

/// What PyTorch would call the parameter that is this input of the node.
std::string usual_leaf(const Node& node, std::size_t input);

/// Whether the name has the word, in any letter case.
bool mentions(std::string_view name, std::string_view word);

/// Some elements from the start, the middle and the end of a float tensor that is not empty.
class Sample {
 public:
  explicit Sample(const Tensor& tensor);

  const std::vector<float>& values() const { return values_; }
  bool is_uniform() const;
  /// It has both zeros and ones, and nothing else.
  bool is_binary() const;
  /// It has a value that no trained weight does, such as a mask's -10000.
  bool has_huge_value() const;

 private:
  std::vector<float> values_;
};

float element_of(const Tensor& tensor, std::int64_t index);

}  // namespace shardrun::onnx
