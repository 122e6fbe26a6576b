#include "runtime/data/cache/appender.h"

#include <random>

#include <fcntl.h>
#include <unistd.h>

namespace shardrun::data {
namespace {

constexpr std::size_t kBufferBytes = 1 << 20;

}  // namespace

File create_unique(const std::filesystem::path& prefix) {
  std::random_device random;
  return {fmt::format("{}.{:08x}{:08x}", prefix.string(), random(), random()), O_RDWR | O_CREAT | O_EXCL,
          0600};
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
  file_.write_at(written_, std::as_bytes(std::span(buffer_)));
  written_ += std::ssize(buffer_);
  buffer_.clear();
}

}  // namespace shardrun::data
