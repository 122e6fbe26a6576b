#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace shardrun {

/// An open file. Every failure, a short read or write included, is an Error that names the path.
/// Positional calls are safe from several threads.
class File {
 public:
  /// `flags` and `mode` as for open(2); O_CLOEXEC is added.
  File(std::filesystem::path path, int flags, unsigned mode = 0666);
  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  void read_at(std::int64_t offset, std::span<std::byte> out) const;
  void write_at(std::int64_t offset, std::span<const std::byte> bytes) const;
  void sync() const;
  std::int64_t size() const;

  int descriptor() const { return descriptor_; }
  const std::filesystem::path& path() const { return path_; }

 private:
  [[noreturn]] void fail(std::string_view action) const;

  std::filesystem::path path_;
  int descriptor_;
};

/// The whole of a file that the user named; pipes work too. Throws InputError.
std::string read_file(const std::filesystem::path& path);

/// Readers see the old content or the new, never a part, even after a power cut.
void write_file_atomically(const std::filesystem::path& path, std::string_view content, unsigned mode = 0666);

/// Makes the names in a folder durable.
void sync_folder(const std::filesystem::path& folder);

}  // namespace shardrun
