#include "runtime/onnx/file/document.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include <fcntl.h>

#include "runtime/base/error.h"
#include "runtime/base/files.h"
#include "runtime/onnx/file/schema.h"
#include "runtime/onnx/file/wire.h"

namespace shardrun::onnx {

std::optional<checkpoint::FloatType> float_type(DataType type) {
  using checkpoint::FloatType;
  if (type == DataType::kFloat) return FloatType::kF32;
  if (type == DataType::kHalf) return FloatType::kF16;
  if (type == DataType::kBfloat16) return FloatType::kBf16;
  if (type == DataType::kDouble) return FloatType::kF64;
  return std::nullopt;
}

std::int64_t element_bytes(DataType type) {
  if (const auto floating = float_type(type)) return checkpoint::element_bytes(*floating);
  if (type == DataType::kUint8 || type == DataType::kInt8 || type == DataType::kBool) return 1;
  return type == DataType::kInt16 ? 2 : type == DataType::kInt32 ? 4 : type == DataType::kInt64 ? 8 : 0;
}

std::string name_of(DataType type) {
  constexpr std::array kNames{"undefined", "float32", "uint8",     "int8",       "uint16",  "int16",
                              "int32",     "int64",   "string",    "bool",       "float16", "float64",
                              "uint32",    "uint64",  "complex64", "complex128", "bfloat16"};
  const auto index = static_cast<std::size_t>(type);
  return index < kNames.size() ? kNames[index] : fmt::format("number {}", static_cast<int>(type));
}

std::int64_t Tensor::numel() const {
  std::int64_t product = 1;
  for (const std::int64_t size : shape) product *= size;
  return product;
}

void Tensor::read_bytes(std::int64_t begin, std::span<std::byte> out) const {
  if (out.empty()) return;
  if (!file.empty()) return File(file, O_RDONLY).read_at(offset + begin, out);
  if (begin + out.size() > held.size()) throw InputError("the tensor {} has no values", name);
  std::memcpy(out.data(), held.data() + begin, out.size());
}

void Tensor::read_floats(std::int64_t begin, std::span<float> out) const {
  const std::int64_t width = element_bytes(type);
  if (type == DataType::kFloat) return read_bytes(begin * width, std::as_writable_bytes(out));
  std::vector<std::byte> stored(out.size() * width);
  read_bytes(begin * width, stored);
  checkpoint::decode(float_type(type).value(), stored, out);
}

TensorPtr float_tensor(std::string name, Shape shape, std::span<const float> values, DataType type) {
  std::string bytes(values.size() * element_bytes(type), '\0');
  checkpoint::encode(float_type(type).value(), values, std::as_writable_bytes(std::span(bytes)));
  return std::make_shared<Tensor>(Tensor{std::move(name), type, std::move(shape), std::move(bytes)});
}

TensorPtr integer_tensor(std::string name, Shape shape, std::span<const std::int64_t> values) {
  std::string bytes(reinterpret_cast<const char*>(values.data()), values.size_bytes());
  return std::make_shared<Tensor>(
      Tensor{std::move(name), DataType::kInt64, std::move(shape), std::move(bytes)});
}

Attribute integer_attribute(std::string name, std::int64_t value) {
  using namespace schema::attribute;
  return {.name = std::move(name),
          .integers = {value},
          .encoded = integer_field(kInt, value) + integer_field(kType, kIntType)};
}

Attribute integers_attribute(std::string name, const std::vector<std::int64_t>& values) {
  using namespace schema::attribute;
  Attribute attribute{.name = std::move(name), .integers = values};
  for (const std::int64_t value : values) attribute.encoded += integer_field(kInts, value);
  attribute.encoded += integer_field(kType, kIntsType);
  return attribute;
}

const Attribute* Node::find(std::string_view attribute) const {
  const auto found = std::ranges::find(attributes, attribute, &Attribute::name);
  return found == attributes.end() ? nullptr : &*found;
}

std::int64_t Node::integer(std::string_view attribute, std::int64_t fallback) const {
  const Attribute* found = find(attribute);
  return found == nullptr ? fallback : found->integers.empty() ? 0 : found->integers[0];
}

std::string Node::title() const {
  if (!name.empty()) return fmt::format("the {} node {}", op, name);
  return fmt::format("the {} node that makes {}", op, outputs.empty() ? "nothing" : outputs[0]);
}

ValueInfo value_info(const std::string& name, DataType type, const std::vector<Dimension>& shape) {
  using namespace schema;
  std::string dimensions;
  for (const Dimension& one : shape) {
    const std::string named = one.name.empty() ? "" : bytes_field(dimension::kName, one.name);
    dimensions +=
        bytes_field(shape::kDimension, one.size ? integer_field(dimension::kSize, *one.size) : named);
  }
  const std::string described = integer_field(tensor_type::kElement, static_cast<int>(type)) +
                                bytes_field(tensor_type::kShape, dimensions);
  return {name, type, shape,
          bytes_field(value::kName, name) + bytes_field(value::kType, bytes_field(type::kTensor, described))};
}

}  // namespace shardrun::onnx
