#include "runtime/onnx/file/limits.h"

#include <algorithm>
#include <array>
#include <map>
#include <tuple>

#include "runtime/base/error.h"
#include "runtime/onnx/file/schema.h"
#include "runtime/onnx/file/wire.h"

namespace shardrun::onnx {
namespace {

constexpr std::int64_t kMaxFields = 1 << 24;
constexpr std::int64_t kMaxNodes = 2'000'000;
constexpr int kMaxGraphDepth = 32;
/// Of graphs and calls together.
constexpr int kMaxDepth = 64;

enum class Part {
  kModel,
  kFunction,
  kGraph,
  kNode,
  kAttribute,
  kTensor,
  kValue,
  kType,
  kTensorType,
  kShape,
  kList
};

struct Member {
  Part owner;
  int number;
  Part part;
};

/// The fields of which the reader makes more than a string.
constexpr auto kMembers = std::to_array<Member>({
    {Part::kGraph, schema::graph::kNode, Part::kNode},
    {Part::kGraph, schema::graph::kInitializer, Part::kTensor},
    {Part::kGraph, schema::graph::kInput, Part::kValue},
    {Part::kGraph, schema::graph::kOutput, Part::kValue},
    {Part::kGraph, schema::graph::kValue, Part::kValue},
    {Part::kModel, schema::model::kGraph, Part::kGraph},
    {Part::kModel, schema::model::kFunction, Part::kFunction},
    {Part::kFunction, schema::function::kNode, Part::kNode},
    {Part::kFunction, schema::function::kDefault, Part::kAttribute},
    {Part::kNode, schema::node::kAttribute, Part::kAttribute},
    {Part::kAttribute, schema::attribute::kTensor, Part::kTensor},
    {Part::kAttribute, schema::attribute::kGraph, Part::kGraph},
    {Part::kAttribute, schema::attribute::kInt, Part::kList},
    {Part::kAttribute, schema::attribute::kInts, Part::kList},
    {Part::kTensor, schema::tensor::kShape, Part::kList},
    {Part::kValue, schema::value::kType, Part::kType},
    {Part::kType, schema::type::kTensor, Part::kTensorType},
    {Part::kTensorType, schema::tensor_type::kShape, Part::kShape},
});

void check_nodes(std::int64_t nodes) {
  if (nodes > kMaxNodes) throw InputError("it has more than {} nodes, the limit", kMaxNodes);
}

void check_fields(std::int64_t fields) {
  if (fields > kMaxFields) throw InputError("its graph has more than {} fields, the limit", kMaxFields);
}

class Census {
 public:
  void count(std::string_view message, Part part, int graphs) {
    if (part == Part::kList)
      return check_fields(fields_ += Field{.type = WireType::kBytes, .bytes = message}.integer_count());
    if (part == Part::kNode) check_nodes(++nodes_);
    if (part == Part::kGraph && graphs++ > kMaxGraphDepth) {
      throw InputError("its graphs are nested more than {} deep", kMaxGraphDepth);
    }
    for (const Field& field : Fields(message)) {
      check_fields(++fields_);
      const auto* member = std::ranges::find_if(
          kMembers, [&](const Member& known) { return known.owner == part && known.number == field.number; });
      if (member != kMembers.end()) count(field.bytes, member->part, graphs);
    }
  }

 private:
  std::int64_t fields_ = 0;
  std::int64_t nodes_ = 0;
};

class Expansion {
 public:
  explicit Expansion(const Document& document) {
    for (const Function& function : document.functions) {
      functions_.try_emplace({function.name, function.domain, function.overload}, &function);
    }
  }

  /// Stops at the limit, so it takes no longer than that many nodes do.
  void count(const std::vector<Node>& nodes, int depth) {
    if (depth > kMaxDepth) {
      throw InputError("its functions call each other without end, or more than {} deep", kMaxDepth);
    }
    check_nodes(nodes_ += std::ssize(nodes));
    for (const Node& node : nodes) {
      check_fields(fields_ +=
                   std::ssize(node.inputs) + std::ssize(node.outputs) + std::ssize(node.attributes));
      for (const Attribute& attribute : node.attributes) {
        if (attribute.graph) count(attribute.graph->nodes, depth + 1);
      }
      const auto called = functions_.find({node.op, node.domain, node.overload});
      if (called != functions_.end()) count(called->second->nodes, depth + 1);
    }
  }

 private:
  std::map<std::tuple<std::string_view, std::string_view, std::string_view>, const Function*> functions_;
  std::int64_t fields_ = 0;
  std::int64_t nodes_ = 0;
};

}  // namespace

void check_encoding(std::string_view model) {
  if (std::ssize(model) > kMaxFileBytes) {
    throw InputError("it is larger than 2 GiB, the limit for an ONNX file; export it with external data");
  }
  Census().count(model, Part::kModel, 0);
}

void check_expansion(const Document& document) { Expansion(document).count(document.graph.nodes, 0); }

}  // namespace shardrun::onnx
