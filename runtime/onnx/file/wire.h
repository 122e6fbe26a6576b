#pragma once

#include <cstdint>
#include <iterator>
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
  /// Of a repeated field, packed or not.
  std::int64_t integer_count() const;
  /// Appends a repeated field's values, packed or not.
  void add_to(std::vector<std::int64_t>& values) const;
  void add_to(std::vector<float>& values) const;
};

/// For a range-based loop over a message, which gives views into it. Each step may throw InputError.
class Fields {
 public:
  explicit Fields(std::string_view message) : rest_(message) { ++*this; }

  Fields begin() const { return *this; }
  static std::default_sentinel_t end() { return {}; }
  bool operator==(std::default_sentinel_t /*end*/) const { return field_.whole.empty(); }
  const Field& operator*() const { return field_; }
  Fields& operator++();

 private:
  std::string_view rest_;
  Field field_;
};

std::string integer_field(int number, std::int64_t value);
std::string bytes_field(int number, std::string_view bytes);
/// What precedes a field's `size` bytes.
std::string bytes_header(int number, std::int64_t size);

}  // namespace shardrun::onnx
