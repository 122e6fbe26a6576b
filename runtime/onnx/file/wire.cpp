#include "runtime/onnx/file/wire.h"

#include <algorithm>
#include <cstring>
#include <limits>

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

std::int64_t Field::integer_count() const {
  if (type == WireType::kVarint) return 1;
  return std::ranges::count_if(bytes, [](std::uint8_t byte) { return byte < 0x80; });
}

void Field::add_to(std::vector<std::int64_t>& values) const {
  if (type == WireType::kVarint) values.push_back(integer);
  for (std::string_view rest = bytes; !rest.empty();) values.push_back(take_varint(rest));
}

void Field::add_to(std::vector<float>& values) const {
  for (std::string_view rest = bytes; !rest.empty();) {
    std::memcpy(&values.emplace_back(), take(rest, sizeof(float)).data(), sizeof(float));
  }
}

Fields& Fields::operator++() {
  field_ = {};
  if (rest_.empty()) return *this;
  const std::string_view start = rest_;
  const std::uint64_t key = take_varint(rest_);
  const bool numbered = key >= 8 && key <= std::numeric_limits<std::uint32_t>::max();
  field_ = {.number = static_cast<int>(key / 8), .type = static_cast<WireType>(key % 8)};
  if (numbered && field_.type == WireType::kVarint) {
    field_.integer = take_varint(rest_);
  } else if (numbered && field_.type == WireType::kBytes) {
    field_.bytes = take(rest_, take_varint(rest_));
  } else if (numbered && (field_.type == WireType::kFixed32 || field_.type == WireType::kFixed64)) {
    field_.bytes = take(rest_, field_.type == WireType::kFixed32 ? 4 : 8);
  } else {
    throw InputError("it is damaged, or is no ONNX file: {} is the tag of no field", key);
  }
  field_.whole = start.substr(0, start.size() - rest_.size());
  return *this;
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
