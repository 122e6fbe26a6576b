#include "runtime/onnx/file/reader.h"

#include <algorithm>
#include <set>
#include <utility>

#include <fcntl.h>
#include <fmt/ranges.h>

#include "runtime/base/error.h"
#include "runtime/base/files.h"
#include "runtime/base/numbers.h"
#include "runtime/onnx/file/limits.h"
#include "runtime/onnx/file/schema.h"
#include "runtime/onnx/file/wire.h"

namespace shardrun::onnx {
namespace {

namespace fs = std::filesystem;
using Entries = std::map<std::string, std::string>;

/// Smaller tensors are quicker to copy than to read again.
constexpr std::size_t kMaxHeldBytes = 4096;
constexpr std::int64_t kMaxNumel = std::int64_t{1} << 48;

/// Only the pages around the graph's structure are ever touched.
Mapping map_graph(const fs::path& path) try {
  if (!fs::is_regular_file(path)) throw InputError("it is not a file");
  if (fs::is_empty(path)) throw InputError("it is empty");
  return Mapping(File(path, O_RDONLY));
} catch (const std::runtime_error& error) {
  throw InputError("{}", error.what());
}

/// The last field of that number, or an empty one.
Field field_of(std::string_view message, int number) {
  Field found;
  for (const Field& field : Fields(message)) {
    if (field.number == number) found = field;
  }
  return found;
}

std::string_view key_of(const Field& entry) { return field_of(entry.bytes, schema::entry::kKey).bytes; }
std::string_view value_of(const Field& entry) { return field_of(entry.bytes, schema::entry::kValue).bytes; }

std::string own_domain_as_empty(const Field& field) { return field.bytes == "ai.onnx" ? "" : field.text(); }

std::vector<std::string_view> quoted_in(std::string_view text) {
  std::vector<std::string_view> found;
  for (std::size_t open = text.find('\''); open != std::string_view::npos;) {
    const std::size_t close = text.find('\'', open + 1);
    if (close == std::string_view::npos) break;
    found.push_back(text.substr(open + 1, close - open - 1));
    open = text.find('\'', close + 1);
  }
  return found;
}

/// From "['', 'encoder', 'encoder.norm', 'layer_norm']", whose last is the operator.
std::string innermost_module(std::string_view scopes) {
  const std::vector<std::string_view> names = quoted_in(scopes);
  return names.size() < 2 ? "" : std::string(names[names.size() - 2]);
}

/// From lines such as "p_norm_bias: PARAMETER target='norm.bias'".
std::map<std::string, bool> declared_tensors(std::string_view signature) {
  std::map<std::string, bool> declared;
  while (!signature.empty()) {
    const std::string_view line = signature.substr(0, signature.find('\n'));
    signature.remove_prefix(std::min(line.size() + 1, signature.size()));
    const std::vector<std::string_view> names = quoted_in(line);
    if (names.empty() || line.find(" target=") == std::string_view::npos) continue;
    declared.emplace(names[0], line.find(": PARAMETER ") != std::string_view::npos);
  }
  return declared;
}

std::vector<Dimension> dimensions_of(std::string_view shape) {
  std::vector<Dimension> dimensions;
  for (const Field& field : Fields(shape)) {
    const Field size = field_of(field.bytes, schema::dimension::kSize);
    dimensions.push_back({size.integer > 0 ? std::optional(size.integer) : std::nullopt,
                          field_of(field.bytes, schema::dimension::kName).text()});
  }
  return dimensions;
}

ValueInfo value_info_of(std::string_view message) {
  using namespace schema;
  const std::string_view described = field_of(field_of(message, value::kType).bytes, type::kTensor).bytes;
  ValueInfo info{.name = field_of(message, value::kName).text(),
                 .type = static_cast<DataType>(field_of(described, tensor_type::kElement).integer),
                 .encoded = std::string(message)};
  const Field shape = field_of(described, tensor_type::kShape);
  if (shape.number != 0) info.shape = dimensions_of(shape.bytes);
  return info;
}

void check_shape(const Tensor& tensor) {
  std::int64_t numel = 1;
  for (const std::int64_t size : tensor.shape) {
    if (size < 0 || size > kMaxNumel / numel) {
      throw InputError("the tensor {} has the impossible shape {}", tensor.name, tensor.shape);
    }
    numel *= std::max<std::int64_t>(size, 1);
  }
}

void check_size(const Tensor& tensor, std::int64_t bytes) {
  if (bytes == tensor.bytes()) return;
  throw InputError("the tensor {} has {} bytes, where its shape {} in {} takes {}", tensor.name, bytes,
                   tensor.shape, name_of(tensor.type), tensor.bytes());
}

std::int64_t count_in(const Entries& entries, const std::string& key, std::int64_t fallback,
                      const Tensor& tensor) {
  const auto found = entries.find(key);
  if (found == entries.end()) return fallback;
  const std::string& text = found->second;
  if (const auto count = to_number<std::int64_t>(text); count && *count >= 0) return *count;
  throw InputError("the external data of the tensor {} has the {} {:?}", tensor.name, key, text);
}

bool is_inside(const fs::path& path, const fs::path& folder) {
  const fs::path relative = path.lexically_relative(folder);
  return !relative.empty() && *relative.begin() != "..";
}

class Reader {
 public:
  enum class Mode { kFile, kSkeleton, kNamesOnly };

  Reader(std::string_view bytes, fs::path file, Mode mode)
      : bytes_(bytes), file_(std::move(file)), mode_(mode) {}

  const std::set<std::string>& locations() const { return locations_; }

  Document document() {
    using namespace schema::model;
    check_encoding(bytes_);
    Document result;
    bool has_graph = false;
    for (const Field& field : Fields(bytes_)) {
      if (field.number == kGraph) {
        result.graph = graph(field.bytes);
        has_graph = true;
      } else if (field.number == kFunction) {
        result.functions.push_back(function(field.bytes));
      } else {
        result.rest += field.whole;
      }
      if (field.number == kOpset &&
          own_domain_as_empty(field_of(field.bytes, schema::opset::kDomain)).empty()) {
        result.opset = field_of(field.bytes, schema::opset::kVersion).integer;
      }
    }
    if (!has_graph || result.graph.outputs.empty()) throw InputError("it holds no graph with an output");
    if (result.opset <= 0) throw InputError("it names no version of ONNX's operators");
    check_expansion(result);
    return result;
  }

  TensorPtr tensor(std::string_view message) {
    using namespace schema::tensor;
    auto result = std::make_shared<Tensor>();
    std::vector<std::string_view> pieces;
    std::vector<Field> integers;
    Entries entries;
    for (const Field& field : Fields(message)) {
      if (field.number == kShape) field.add_to(result->shape);
      if (field.number == kType) result->type = static_cast<DataType>(field.integer);
      if (field.number == kName) result->name = field.text();
      if (field.number == kRaw || field.number == kFloats || field.number == kDoubles)
        pieces.push_back(field.bytes);
      if (field.number == kInt32s || field.number == kInt64s) integers.push_back(field);
      if (field.number == kExternal) entries.emplace(key_of(field), value_of(field));
      if (field.number == kLocation) result->external = field.integer != 0;
    }
    check_shape(*result);
    if (element_bytes(result->type) == 0) {
      result->held = message;
    } else if (mode_ == Mode::kSkeleton && entries.contains(schema::kParameterKey)) {
      result->weight = {entries[schema::kParameterKey], entries.contains(schema::kTransposedKey)};
    } else if (result->external) {
      locate(*result, entries);
    } else {
      store(*result, pieces, integers);
    }
    return result;
  }

 private:
  void store(Tensor& tensor, const std::vector<std::string_view>& pieces,
             const std::vector<Field>& integers) const {
    if (pieces.size() == 1 && pieces[0].size() > kMaxHeldBytes && mode_ != Mode::kSkeleton) {
      tensor.file = file_;
      tensor.offset = pieces[0].data() - bytes_.data();
      return check_size(tensor, std::ssize(pieces[0]));
    }
    std::int64_t bytes = 0;
    for (const std::string_view piece : pieces) bytes += std::ssize(piece);
    for (const Field& field : integers) bytes += field.integer_count() * element_bytes(tensor.type);
    check_size(tensor, bytes);

    for (const std::string_view piece : pieces) tensor.held += piece;
    std::vector<std::int64_t> values;
    for (const Field& field : integers) field.add_to(values);
    for (const std::int64_t& value : values) {
      tensor.held.append(reinterpret_cast<const char*>(&value), element_bytes(tensor.type));
    }
  }

  void locate(Tensor& tensor, Entries& entries) {
    const std::string& location = entries["location"];
    const fs::path relative = fs::path(location).lexically_normal();
    if (location.empty() || location.find('\0') != std::string::npos || relative.is_absolute() ||
        *relative.begin() == "..") {
      refuse_outside(tensor, location);
    }
    locations_.insert(relative);
    if (mode_ == Mode::kNamesOnly) return;
    std::error_code failure;
    const fs::path folder = fs::absolute(file_).parent_path();
    tensor.file = fs::canonical(folder / relative, failure);
    if (failure || !fs::is_regular_file(tensor.file)) {
      throw InputError("the tensor {} is in the external file {:?}, which is not beside it", tensor.name,
                       location);
    }
    // In a hub's cache, the model and its data are both links into one other folder.
    if (!is_inside(tensor.file, fs::canonical(folder)) &&
        tensor.file.parent_path() != fs::canonical(file_).parent_path()) {
      refuse_outside(tensor, location);
    }
    tensor.offset = count_in(entries, "offset", 0, tensor);
    check_size(tensor, count_in(entries, "length", tensor.bytes(), tensor));
    const auto size = static_cast<std::int64_t>(fs::file_size(tensor.file));
    if (tensor.offset > size - tensor.bytes()) {
      throw InputError(
          "its external file {:?} is cut short: it has {} bytes, and the tensor {} takes {} from {}",
          location, size, tensor.name, tensor.bytes(), tensor.offset);
    }
  }

  [[noreturn]] static void refuse_outside(const Tensor& tensor, const std::string& location) {
    throw InputError("the external data of the tensor {} is in {:?}, outside the model's folder", tensor.name,
                     location);
  }

  Attribute attribute(std::string_view message) {
    using namespace schema::attribute;
    Attribute result;
    for (const Field& field : Fields(message)) {
      if (field.number == kName) {
        result.name = field.text();
      } else if (field.number == kTensor) {
        result.tensor = tensor(field.bytes);
      } else if (field.number == kGraph) {
        result.graph = std::make_shared<Graph>(graph(field.bytes));
      } else {
        result.encoded += field.whole;
      }
      if (field.number == kReference) result.reference = field.text();
      if (field.number == kFloat || field.number == kFloats) field.add_to(result.numbers);
      if (field.number == kInt || field.number == kInts) field.add_to(result.integers);
      if (field.number == kString || field.number == kStrings) result.texts.push_back(field.text());
    }
    return result;
  }

  Node node(std::string_view message) {
    using namespace schema::node;
    Node result;
    for (const Field& field : Fields(message)) {
      if (field.number == kInput) result.inputs.push_back(field.text());
      if (field.number == kOutput) result.outputs.push_back(field.text());
      if (field.number == kName) result.name = field.text();
      if (field.number == kOperator) result.op = field.text();
      if (field.number == kAttribute) result.attributes.push_back(attribute(field.bytes));
      if (field.number > kAttribute) result.rest += field.whole;
      if (field.number == kDomain) result.domain = own_domain_as_empty(field);
      if (field.number == kOverload) result.overload = field.text();
      if (field.number == kMetadata && key_of(field) == "pkg.torch.onnx.name_scopes") {
        result.module = innermost_module(value_of(field));
      }
    }
    return result;
  }

  Graph graph(std::string_view message) {
    using namespace schema::graph;
    Graph result;
    for (const Field& field : Fields(message)) {
      if (field.number == kNode) {
        result.nodes.push_back(node(field.bytes));
      } else if (field.number == kInitializer) {
        result.initializers.push_back(tensor(field.bytes));
      } else if (field.number == kInput) {
        result.inputs.push_back(value_info_of(field.bytes));
      } else if (field.number == kOutput) {
        result.outputs.push_back(value_info_of(field.bytes));
      } else if (field.number == kValue) {
        result.values.push_back(value_info_of(field.bytes));
      } else {
        result.rest += field.whole;
      }
      if (field.number == kSparse) throw InputError("it has sparse initializers; store them as dense ones");
      if (field.number == kMetadata && key_of(field) == "pkg.torch.export.ExportedProgram.graph_signature") {
        result.declared = declared_tensors(value_of(field));
      }
    }
    return result;
  }

  Function function(std::string_view message) {
    using namespace schema::function;
    Function result;
    for (const Field& field : Fields(message)) {
      if (field.number == kName) result.name = field.text();
      if (field.number == kDomain) result.domain = own_domain_as_empty(field);
      if (field.number == kOverload) result.overload = field.text();
      if (field.number == kInput) result.inputs.push_back(field.text());
      if (field.number == kOutput) result.outputs.push_back(field.text());
      if (field.number == kDefault) result.defaults.push_back(attribute(field.bytes));
      if (field.number == kNode) {
        result.nodes.push_back(node(field.bytes));
      } else {
        result.rest += field.whole;
      }
    }
    return result;
  }

  std::string_view bytes_;
  fs::path file_;
  Mode mode_;
  std::set<std::string> locations_;
};

}  // namespace

Document read_document(const fs::path& file) {
  const Mapping mapping = map_graph(file);
  if (mapping.text().starts_with("version https://git-lfs")) {
    throw InputError("it is only a Git LFS pointer; run `git lfs pull` in its folder");
  }
  return Reader(mapping.text(), file, Reader::Mode::kFile).document();
}

Document read_skeleton(std::string_view skeleton) {
  return Reader(skeleton, {}, Reader::Mode::kSkeleton).document();
}

TensorPtr read_tensor(const fs::path& file) {
  const Mapping mapping = map_graph(file);
  return Reader(mapping.text(), file, Reader::Mode::kFile).tensor(mapping.text());
}

std::vector<std::string> external_files(const fs::path& file) {
  const Mapping mapping = map_graph(file);
  Reader reader(mapping.text(), file, Reader::Mode::kNamesOnly);
  reader.document();
  return {reader.locations().begin(), reader.locations().end()};
}

}  // namespace shardrun::onnx
