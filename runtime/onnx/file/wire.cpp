#include "runtime/onnx/file/wire.h"

#include <cstring>

#include "runtime/base/error.h"

namespace shardrun::onnx {
namespace {

std::string_view take(std::string_view& rest, std::uint64_t size) {
  if (size > rest.size()) {
    throw InputError("it is cut short, or is no ONNX file: a field of {} bytes has only {} left", size,
                     rest.size());
  }
  const std::string_view taken = rest.substr(0, size);
  rest.remove_prefix(size);
  return taken;
}

std::uint64_t take_varint(std::string_view& rest) {
  std::uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = static_cast<std::uint8_t>(take(rest, 1)[0]);
    value |= static_cast<std::uint64_t>(byte & 0x7fU) << shift;
    if (byte < 0x80) return value;
  }
  throw InputError("it is damaged, or is no ONNX file: a number has no end");
}

std::string varint(std::uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80U);
  return bytes + static_cast<char>(value);
}

std::string tag(int number, WireType type) { return varint(number * 8 + static_cast<int>(type)); }

}  // namespace

void Field::add_to(std::vector<std::int64_t>& values) const {
  if (type == WireType::kVarint) values.push_back(integer);
  for (std::string_view rest = bytes; !rest.empty();) values.push_back(take_varint(rest));
}

void Field::add_to(std::vector<float>& values) const {
  for (std::string_view rest = bytes; !rest.empty();) {
    std::memcpy(&values.emplace_back(), take(rest, sizeof(float)).data(), sizeof(float));
  }
}

std::vector<Field> fields_of(std::string_view message) {
  std::vector<Field> fields;
  while (!message.empty()) {
    const std::string_view start = message;
    const std::uint64_t key = take_varint(message);
    Field field{.number = static_cast<int>(key / 8), .type = static_cast<WireType>(key % 8)};
    if (field.type == WireType::kVarint && key >= 8) {
      field.integer = take_varint(message);
    } else if (field.type == WireType::kBytes && key >= 8) {
      field.bytes = take(message, take_varint(message));
    } else if (field.type == WireType::kFixed32 || field.type == WireType::kFixed64) {
      field.bytes = take(message, field.type == WireType::kFixed32 ? 4 : 8);
    } else {
      throw InputError("it is damaged, or is no ONNX file: {} is the tag of no field", key);
    }
    field.whole = start.substr(0, start.size() - message.size());
    fields.push_back(field);
  }
  return fields;
}

std::string integer_field(int number, std::int64_t value) {
  return tag(number, WireType::kVarint) + varint(value);
}

std::string bytes_field(int number, std::string_view bytes) {
  return bytes_header(number, std::ssize(bytes)).append(bytes);
}

std::string bytes_header(int number, std::int64_t size) {
  return tag(number, WireType::kBytes) + varint(size);
}

}  // namespace shardrun::onnx
