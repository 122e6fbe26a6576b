#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "runtime/base/descriptor.h"
#include "runtime/base/error.h"

namespace shardrun {

/// A file could not be opened, read, written or mapped.
class StorageError : public Error {
 public:
  using Error::Error;
};

/// An open file. Every failure, a short read or write included, is a StorageError that names the path.
/// Positional calls are safe from several threads.
class File {
 public:
  /// `flags` and `mode` as for open(2); O_CLOEXEC is added.
  File(std::filesystem::path path, int flags, unsigned mode = 0666);

  void read_at(std::int64_t offset, std::span<std::byte> out) const;
  /// The first `count` bytes, or all of a shorter file.
  std::string first_bytes(std::int64_t count) const;
  /// Passes the whole file to `use`, a megabyte at a time.
  void read_blocks(const std::function<void(std::span<const std::byte>)>& use) const;
  void write_at(std::int64_t offset, std::span<const std::byte> bytes) const;
  void sync() const;
  std::int64_t size() const;

  int descriptor() const { return descriptor_.get(); }
  const std::filesystem::path& path() const { return path_; }

  /// Throws "cannot ACTION PATH: ...", with the cause that errno gives.
  [[noreturn]] void fail(std::string_view action) const;

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
};

/// The whole of a file, mapped read-only. It may outlive the File. Throws StorageError.
class Mapping {
 public:
  explicit Mapping(const File& file);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::int64_t size() const { return size_; }
  std::string_view text() const { return {bytes_, static_cast<std::size_t>(size_)}; }
  /// `offset` is in bytes.
  template <typename Value>
  std::span<const Value> view(std::int64_t offset, std::int64_t count) const {
    return {reinterpret_cast<const Value*>(bytes_ + offset), static_cast<std::size_t>(count)};
  }
  /// Leaves the pages that were read to the system's cache, so that they do not count as this process's
  /// memory. Views stay valid, and other threads may go on reading.
  void release() const;

 private:
  char* bytes_ = nullptr;
  std::int64_t size_;
};

/// Opens a file that the user named for reading, with any further `flags`. Throws InputError.
File open_input(const std::filesystem::path& path, int flags = 0);

/// The whole of a file that the user named; pipes work too. A file larger than `max_bytes` is refused unread,
/// and an endless one is read only that far. Throws InputError.
std::string read_file(const std::filesystem::path& path, std::size_t max_bytes = SIZE_MAX);

/// Readers see the old content or the new, never a part, even after a power cut.
void write_file_atomically(const std::filesystem::path& path, std::string_view content, unsigned mode = 0666);

/// Makes the names in a folder durable.
void sync_folder(const std::filesystem::path& folder);

}  // namespace shardrun
