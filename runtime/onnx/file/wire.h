#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// Protocol Buffers' encoding. Generated classes would copy every weight into memory, and cannot say where
// in a file a field lies; these leave the weights where they are.

namespace shardrun::onnx {

enum class WireType { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

struct Field {
  int number = 0;
  WireType type = WireType::kVarint;
  /// Of a varint.
  std::int64_t integer = 0;
  /// Of the other types.
  std::string_view bytes;
  /// With its tag.
  std::string_view whole;

  std::string text() const { return std::string(bytes); }
  /// Appends a repeated field's values, packed or not.
  void add_to(std::vector<std::int64_t>& values) const;
  void add_to(std::vector<float>& values) const;
};

/// Views into `message`. Throws InputError.
std::vector<Field> fields_of(std::string_view message);

std::string integer_field(int number, std::int64_t value);
std::string bytes_field(int number, std::string_view bytes);
/// What precedes a field's `size` bytes.
std::string bytes_header(int number, std::int64_t size);

}  // namespace shardrun::onnx
