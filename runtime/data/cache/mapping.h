#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "runtime/base/error.h"
#include "runtime/base/files.h"

/// Files that are written from start to end, and then read through memory.
namespace shardrun::data {

/// The folder cannot hold the rows, but another may.
class StorageError : public Error {
 public:
  using Error::Error;
};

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

/// The whole of a file, read-only. Throws StorageError.
class Mapping {
 public:
  explicit Mapping(const File& file);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::int64_t size() const { return size_; }
  /// `offset` is in bytes.
  template <typename Value>
  std::span<const Value> view(std::int64_t offset, std::int64_t count) const {
    return {reinterpret_cast<const Value*>(bytes_ + offset), static_cast<std::size_t>(count)};
  }
  /// Leaves the pages that were read to the system's cache, so that they do not count as this process's
  /// memory. Views stay valid, and other threads may go on reading.
  void release() const;

 private:
  std::byte* bytes_ = nullptr;
  std::int64_t size_;
};

}  // namespace shardrun::data
