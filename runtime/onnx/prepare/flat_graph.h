#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/onnx/file/document.h"

namespace shardrun::onnx {

/// What some values of a document depend on, in the simplest form: no functions, no Identity or Constant
/// nodes, and each name used once, in branches too.
struct FlatGraph {
  std::vector<Node> nodes;
  /// The initializers and constants. They are the document's own, so a change to one shows in both.
  std::unordered_map<std::string, TensorPtr> stored;
  /// The names of the initializers among them, and of the constants that a file holds as tensors, in order.
  std::vector<std::string> initializers;
  std::vector<std::string> constants;
  /// Those that are used.
  std::vector<std::string> inputs;
  /// The names that the wanted values have here.
  std::vector<std::string> outputs;
  std::int64_t opset = 0;
};

/// Throws an InputError for a broken graph, and one that lists all the operators and types that are not
/// supported.
FlatGraph flatten(const Document& document, const std::vector<std::string>& wanted);

/// Who makes and who reads each value, branches included. It points into the nodes.
class Wiring {
 public:
  struct Use {
    const Node* node;
    std::size_t input;
  };

  explicit Wiring(const std::vector<Node>& nodes) { add(nodes); }

  /// Null for an input or a stored tensor.
  const Node* maker(const std::string& value) const;
  const std::vector<Use>& uses(const std::string& value) const;
  /// The uses of a value's elements, looking through the nodes that only move or cast them.
  std::vector<Use> final_uses(const std::string& value) const;

 private:
  void add(const std::vector<Node>& nodes);

  std::unordered_map<std::string, const Node*> makers_;
  std::unordered_map<std::string, std::vector<Use>> uses_;
};

}  // namespace shardrun::onnx
