#include "runtime/base/files.h"

#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/base/error.h"

namespace shardrun {

File::File(std::filesystem::path path, int flags, unsigned mode)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), flags | O_CLOEXEC, mode)) {
  if (descriptor_ < 0) fail((flags & O_CREAT) != 0 ? "create" : "open");
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

void File::read_at(std::int64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = ::pread(descriptor_, out.data(), out.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("read");
    if (count == 0) throw Error("{} ends at byte {}, {} bytes too soon", path_.string(), size(), out.size());
    offset += count;
    out = out.subspan(count);
  }
}

void File::write_at(std::int64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("write");
    if (count == 0) throw Error("short write to {}: {} bytes were not taken", path_.string(), bytes.size());
    offset += count;
    bytes = bytes.subspan(count);
  }
}

void File::sync() const {
  // Some file systems cannot sync a folder, and say so with EINVAL.
  if (::fsync(descriptor_) != 0 && errno != EINVAL) fail("sync");
}

std::int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) fail("measure");
  return status.st_size;
}

void File::fail(std::string_view action) const {
  const std::string cause = std::generic_category().message(errno);
  throw Error("cannot {} {}: {}", action, path_.string(), cause);
}

std::string read_file(const std::filesystem::path& path) {
  try {
    const File file(path, O_RDONLY);
    std::string content;
    std::array<char, 1 << 16> block{};
    while (const ssize_t count = ::read(file.descriptor(), block.data(), block.size())) {
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) throw Error("cannot read {}: {}", path.string(), std::generic_category().message(errno));
      content.append(block.data(), count);
    }
    return content;
  } catch (const Error& error) {
    throw InputError("{}", error.what());
  }
}

void write_file_atomically(const std::filesystem::path& path, std::string_view content, unsigned mode) {
  const std::filesystem::path partial = fmt::format("{}.{}.partial", path.string(), ::getpid());
  std::error_code failure;
  try {
    const File file(partial, O_WRONLY | O_CREAT | O_TRUNC, mode);
    file.write_at(0, std::as_bytes(std::span(content)));
    file.sync();
    std::filesystem::rename(partial, path, failure);
    if (failure) throw Error("cannot write {}: {}", path.string(), failure.message());
  } catch (const Error&) {
    std::filesystem::remove(partial, failure);
    throw;
  }
  sync_folder(path.has_parent_path() ? path.parent_path() : ".");
}

void sync_folder(const std::filesystem::path& folder) { File(folder, O_RDONLY | O_DIRECTORY).sync(); }

}  // namespace shardrun
