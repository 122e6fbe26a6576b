#include "runtime/onnx/file/writer.h"

#include <utility>

#include "runtime/onnx/file/schema.h"
#include "runtime/onnx/file/wire.h"

namespace shardrun::onnx {
namespace {

constexpr std::int64_t kExternalAlignment = 64;

/// A message's encoding, with gaps for weights.
struct Encoding {
  std::string literal;
  /// Their offsets count the gaps before them.
  std::vector<Slot> gaps;
  std::int64_t gap_bytes = 0;

  std::int64_t size() const { return std::ssize(literal) + gap_bytes; }

  void add(int number, const Encoding& message) {
    literal += bytes_header(number, message.size());
    for (const Slot& gap : message.gaps) gaps.push_back({gap.tensor, size() + gap.offset});
    literal += message.literal;
    gap_bytes += message.gap_bytes;
  }
};

std::string external_entry(std::string_view key, std::string_view value) {
  return bytes_field(schema::tensor::kExternal,
                     bytes_field(schema::entry::kKey, key) + bytes_field(schema::entry::kValue, value));
}

class Writer {
 public:
  enum class Weights { kNamed, kInside, kExternal };

  Writer(Weights weights, std::string data_file) : weights_(weights), data_file_(std::move(data_file)) {}

  Encoding document(const Document& document) {
    Encoding result{document.rest};
    result.add(schema::model::kGraph, graph(document.graph));
    for (const Function& function : document.functions) {
      Encoding body{function.rest};
      for (const Node& one : function.nodes) body.add(schema::function::kNode, node(one));
      result.add(schema::model::kFunction, body);
    }
    return result;
  }

  /// Its slots and size of external data.
  FileLayout take_layout() { return std::move(layout_); }

 private:
  Encoding tensor(const Tensor& tensor) {
    using namespace schema::tensor;
    if (element_bytes(tensor.type) == 0) return {tensor.held};
    Encoding result;
    for (const std::int64_t size : tensor.shape) result.literal += integer_field(kShape, size);
    result.literal += integer_field(kType, static_cast<int>(tensor.type));
    if (!tensor.name.empty()) result.literal += bytes_field(kName, tensor.name);
    if (!tensor.weight) {
      std::string bytes(tensor.bytes(), '\0');
      tensor.read_bytes(0, std::as_writable_bytes(std::span(bytes)));
      result.literal += bytes_field(kRaw, bytes);
    } else if (weights_ == Weights::kNamed) {
      result.literal += external_entry(schema::kParameterKey, tensor.weight->parameter);
      if (tensor.weight->transposed) result.literal += external_entry(schema::kTransposedKey, "1");
      result.literal += integer_field(kLocation, tensor.external ? 1 : 0);
    } else if (weights_ == Weights::kExternal) {
      result.literal += place_outside(tensor) + integer_field(kLocation, 1);
    } else {
      result.literal += bytes_header(kRaw, tensor.bytes());
      result.gaps.push_back({&tensor, result.size()});
      result.gap_bytes = tensor.bytes();
    }
    return result;
  }

  std::string place_outside(const Tensor& tensor) {
    const std::int64_t offset =
        (layout_.external_bytes + kExternalAlignment - 1) / kExternalAlignment * kExternalAlignment;
    layout_.slots.push_back({&tensor, offset});
    layout_.external_bytes = offset + tensor.bytes();
    return external_entry("location", data_file_) + external_entry("offset", std::to_string(offset)) +
           external_entry("length", std::to_string(tensor.bytes()));
  }

  Encoding node(const Node& node) {
    using namespace schema::node;
    Encoding result;
    for (const std::string& input : node.inputs) result.literal += bytes_field(kInput, input);
    for (const std::string& output : node.outputs) result.literal += bytes_field(kOutput, output);
    if (!node.name.empty()) result.literal += bytes_field(kName, node.name);
    result.literal += bytes_field(kOperator, node.op);
    for (const Attribute& attribute : node.attributes) {
      Encoding encoded{bytes_field(schema::attribute::kName, attribute.name) + attribute.encoded};
      if (attribute.tensor) encoded.add(schema::attribute::kTensor, tensor(*attribute.tensor));
      if (attribute.graph) encoded.add(schema::attribute::kGraph, graph(*attribute.graph));
      result.add(kAttribute, encoded);
    }
    result.literal += node.rest;
    return result;
  }

  Encoding graph(const Graph& graph) {
    using namespace schema::graph;
    Encoding result;
    for (const Node& one : graph.nodes) result.add(kNode, node(one));
    for (const TensorPtr& initializer : graph.initializers) result.add(kInitializer, tensor(*initializer));
    for (const ValueInfo& input : graph.inputs) result.literal += bytes_field(kInput, input.encoded);
    for (const ValueInfo& output : graph.outputs) result.literal += bytes_field(kOutput, output.encoded);
    for (const ValueInfo& value : graph.values) result.literal += bytes_field(kValue, value.encoded);
    result.literal += graph.rest;
    return result;
  }

  Weights weights_;
  std::string data_file_;
  FileLayout layout_;
};

}  // namespace

std::string write_skeleton(const Document& document) {
  return Writer(Writer::Weights::kNamed, "").document(document).literal;
}

FileLayout lay_out(const Document& document, const std::string& data_file) {
  Writer writer(data_file.empty() ? Writer::Weights::kInside : Writer::Weights::kExternal, data_file);
  const Encoding encoding = writer.document(document);
  FileLayout layout = writer.take_layout();
  std::size_t done = 0;
  for (const Slot& gap : encoding.gaps) {
    const std::size_t length = gap.offset - layout.bytes;
    layout.pieces.push_back({layout.bytes, encoding.literal.substr(done, length)});
    layout.slots.push_back(gap);
    layout.bytes = gap.offset + gap.tensor->bytes();
    done += length;
  }
  layout.pieces.push_back({layout.bytes, encoding.literal.substr(done)});
  layout.bytes = encoding.size();
  return layout;
}

}  // namespace shardrun::onnx
