#include "runtime/base/files.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>
#include <vector>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace shardrun {

File::File(std::filesystem::path path, int flags, unsigned mode)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), flags | O_CLOEXEC, mode)) {
  if (descriptor() < 0) fail((flags & O_CREAT) != 0 ? "create" : "open");
}

void File::read_at(std::int64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = ::pread(descriptor(), out.data(), out.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("read");
    if (count == 0)
      throw StorageError("{} ends at byte {}, {} bytes too soon", path_.string(), size(), out.size());
    offset += count;
    out = out.subspan(count);
  }
}

std::string File::first_bytes(std::int64_t count) const {
  std::string start(std::min(size(), count), '\0');
  read_at(0, std::as_writable_bytes(std::span(start)));
  return start;
}

void File::read_blocks(const std::function<void(std::span<const std::byte>)>& use) const {
  std::vector<std::byte> block;
  for (std::int64_t offset = 0, end = size(); offset < end; offset += std::ssize(block)) {
    block.resize(std::min<std::int64_t>(end - offset, 1 << 20));
    read_at(offset, block);
    use(block);
  }
}

void File::write_at(std::int64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::pwrite(descriptor(), bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("write");
    if (count == 0)
      throw StorageError("short write to {}: {} bytes were not taken", path_.string(), bytes.size());
    offset += count;
    bytes = bytes.subspan(count);
  }
}

void File::sync() const {
  // Some file systems cannot sync a folder, and say so with EINVAL.
  if (::fsync(descriptor()) != 0 && errno != EINVAL) fail("sync");
}

std::int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor(), &status) != 0) fail("measure");
  return status.st_size;
}

void File::fail(std::string_view action) const {
  const std::string cause = std::generic_category().message(errno);
  throw StorageError("cannot {} {}: {}", action, path_.string(), cause);
}

Mapping::Mapping(const File& file) : size_(file.size()) {
  if (size_ == 0) return;
  void* address = ::mmap(nullptr, size_, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (address == MAP_FAILED) file.fail("map");
  bytes_ = static_cast<char*>(address);
}

Mapping::~Mapping() {
  if (bytes_ != nullptr) ::munmap(bytes_, size_);
}

void Mapping::release() const {
  if (bytes_ != nullptr) ::madvise(bytes_, size_, MADV_DONTNEED);
}

File open_input(const std::filesystem::path& path, int flags) try {
  return {path, O_RDONLY | flags};
} catch (const StorageError& error) {
  throw InputError("{}", error.what());
}

std::string read_file(const std::filesystem::path& path, std::size_t max_bytes) try {
  const auto within_limit = [&](std::size_t bytes) {
    if (bytes <= max_bytes) return bytes;
    throw InputError("{} is larger than {} MiB, the limit for such a file", path.string(), max_bytes >> 20);
  };
  const File file(path, O_RDONLY);
  std::string content;
  content.reserve(within_limit(file.size()));
  std::array<char, 1 << 16> block{};
  while (const ssize_t count = ::read(file.descriptor(), block.data(), block.size())) {
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) file.fail("read");
    within_limit(content.size() + count);
    content.append(block.data(), count);
  }
  return content;
} catch (const StorageError& error) {
  throw InputError("{}", error.what());
}

void write_file_atomically(const std::filesystem::path& path, std::string_view content, unsigned mode) {
  const std::filesystem::path partial = fmt::format("{}.{}.partial", path.string(), ::getpid());
  std::error_code failure;
  try {
    const File file(partial, O_WRONLY | O_CREAT | O_TRUNC, mode);
    file.write_at(0, std::as_bytes(std::span(content)));
    file.sync();
    std::filesystem::rename(partial, path, failure);
    if (failure) throw StorageError("cannot write {}: {}", path.string(), failure.message());
  } catch (const Error&) {
    std::filesystem::remove(partial, failure);
    throw;
  }
  sync_folder(path.has_parent_path() ? path.parent_path() : ".");
}

void sync_folder(const std::filesystem::path& folder) { File(folder, O_RDONLY | O_DIRECTORY).sync(); }

}  // namespace shardrun
