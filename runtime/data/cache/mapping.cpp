#include "runtime/data/cache/mapping.h"

#include <cerrno>
#include <random>
#include <system_error>

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

namespace shardrun::data {
namespace {

constexpr std::size_t kBufferBytes = 1 << 20;

}  // namespace

File create_unique(const std::filesystem::path& prefix) {
  std::random_device random;
  try {
    return {fmt::format("{}.{:08x}{:08x}", prefix.string(), random(), random()), O_RDWR | O_CREAT | O_EXCL,
            0600};
  } catch (const Error& error) {
    throw StorageError("{}", error.what());
  }
}

File create_unnamed(const std::filesystem::path& folder) {
  File file = create_unique(folder / "shardrun-rows");
  ::unlink(file.path().c_str());
  return file;
}

void Appender::append(std::span<const std::byte> bytes) {
  buffer_.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (buffer_.size() >= kBufferBytes) flush();
}

void Appender::flush() {
  try {
    file_.write_at(written_, std::as_bytes(std::span(buffer_)));
  } catch (const Error& error) {
    throw StorageError("{}", error.what());
  }
  written_ += std::ssize(buffer_);
  buffer_.clear();
}

Mapping::Mapping(const File& file) : size_(file.size()) {
  if (size_ == 0) return;
  void* address = ::mmap(nullptr, size_, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (address == MAP_FAILED) {
    throw StorageError("cannot map {}: {}", file.path().string(), std::generic_category().message(errno));
  }
  bytes_ = static_cast<std::byte*>(address);
}

Mapping::~Mapping() {
  if (bytes_ != nullptr) ::munmap(bytes_, size_);
}

void Mapping::release() const {
  if (bytes_ != nullptr) ::madvise(bytes_, size_, MADV_DONTNEED);
}

}  // namespace shardrun::data
