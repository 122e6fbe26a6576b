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

using Functions = std::map<std::tuple<std::string_view, std::string_view, std::string_view>, const Function*>;

/// Counting stops at a limit, so it takes no longer than that many nodes or fields do.
class Census {
 public:
  void count_encoded(std::string_view message, Part part, int graphs) {
    if (part == Part::kList)
      return add_fields(Field{.type = WireType::kBytes, .bytes = message}.integer_count());
    if (part == Part::kNode) add_nodes(1);
    if (part == Part::kGraph && graphs++ > kMaxGraphDepth) {
      throw InputError("its graphs are nested more than {} deep", kMaxGraphDepth);
    }
    for (const Field& field : Fields(message)) {
      add_fields(1);
      const auto* member = std::ranges::find_if(
          kMembers, [&](const Member& known) { return known.owner == part && known.number == field.number; });
      if (member != kMembers.end()) count_encoded(field.bytes, member->part, graphs);
    }
  }

  void count_inlined(const std::vector<Node>& nodes, const Functions& functions, int depth) {
    if (depth > kMaxDepth) {
      throw InputError("its functions call each other without end, or more than {} deep", kMaxDepth);
    }
    add_nodes(std::ssize(nodes));
    for (const Node& node : nodes) {
      add_fields(std::ssize(node.inputs) + std::ssize(node.outputs) + std::ssize(node.attributes));
      for (const Attribute& attribute : node.attributes) {
        if (attribute.graph) count_inlined(attribute.graph->nodes, functions, depth + 1);
      }
      const auto called = functions.find({node.op, node.domain, node.overload});
      if (called != functions.end()) count_inlined(called->second->nodes, functions, depth + 1);
    }
  }

 private:
  void add_nodes(std::int64_t count) {
    nodes_ += count;
    if (nodes_ > kMaxNodes) throw InputError("it has more than {} nodes, the limit", kMaxNodes);
  }

  void add_fields(std::int64_t count) {
    fields_ += count;
    if (fields_ > kMaxFields) throw InputError("its graph has more than {} fields, the limit", kMaxFields);
  }

  std::int64_t fields_ = 0;
  std::int64_t nodes_ = 0;
};

}  // namespace

void check_encoding(std::string_view model) {
  if (std::ssize(model) > kMaxFileBytes) {
    throw InputError("it is larger than 2 GiB, the limit for an ONNX file; export it with external data");
  }
  Census().count_encoded(model, Part::kModel, 0);
}

void check_expansion(const Document& document) {
  Functions functions;
  for (const Function& one : document.functions)
    functions.try_emplace({one.name, one.domain, one.overload}, &one);
  Census().count_inlined(document.graph.nodes, functions, 0);
}

}  // namespace shardrun::onnx
