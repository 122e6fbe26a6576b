#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>

#include "runtime/base/files.h"

namespace shardrun::offload {

/// Direct I/O needs offsets, lengths and addresses that are multiples of this.
inline constexpr std::int64_t kBlockBytes = 4096;

/// A nameless file of zeros, with all its space reserved, that keeps nothing in the page cache.
/// Any offset and length will do. Memory whose address equals the offset modulo kBlockBytes is not
/// copied on the way. For one thread at a time.
class ScratchFile {
 public:
  /// Without `try_direct`, or where the file system has no direct I/O, each transfer goes through the
  /// page cache and is then dropped from it: a cgroup's cap counts cached pages.
  ScratchFile(const std::filesystem::path& folder, std::int64_t bytes, bool try_direct = true);

  void read(std::int64_t offset, std::span<std::byte> out) const;
  void write(std::int64_t offset, std::span<const std::byte> bytes) const;

 private:
  void reserve(std::int64_t bytes) const;
  bool enable_direct() const;
  void read_blocks(std::int64_t offset, std::span<std::byte> out) const;
  void write_blocks(std::int64_t offset, std::span<const std::byte> bytes) const;

  std::filesystem::path folder_;
  File file_;
  bool direct_ = false;
};

}  // namespace shardrun::offload
