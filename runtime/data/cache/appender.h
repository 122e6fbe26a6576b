#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "runtime/base/files.h"

/// The temporary files into which rows are written, from start to end.
namespace shardrun::data {

/// A new file, for this user alone, whose name starts with `prefix`. Throws StorageError.
File create_unique(const std::filesystem::path& prefix);
/// The same without a name, so that it goes when the process does.
File create_unnamed(const std::filesystem::path& folder);

/// Buffers the writes to a file, which must outlive it. Throws StorageError.
class Appender {
 public:
  explicit Appender(const File& file) : file_(file) {}

  void append(std::span<const std::byte> bytes);
  template <typename Value>
  void append_one(const Value& value) {
    append(std::as_bytes(std::span(&value, 1)));
  }
  void flush();
  std::int64_t size() const { return written_ + std::ssize(buffer_); }

 private:
  const File& file_;
  std::int64_t written_ = 0;
  std::string buffer_;
};

}  // namespace shardrun::data
