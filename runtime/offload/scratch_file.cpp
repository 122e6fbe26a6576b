#include "runtime/offload/scratch_file.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <random>
#include <system_error>

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "runtime/base/error.h"
#include "runtime/base/text.h"

namespace shardrun::offload {
namespace {

constexpr std::int64_t kBounceBytes = 16 * kBlockBytes;

struct alignas(kBlockBytes) Bounce {
  std::array<std::byte, kBounceBytes> bytes;
};

std::int64_t whole_blocks(std::int64_t bytes) {
  return (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
}

/// The next part of a transfer.
struct Step {
  std::int64_t bytes;
  /// Whether it is whole blocks at an aligned address. If not, it goes through a Bounce.
  bool aligned;
  /// How far into its first block it starts.
  std::int64_t skipped;
};

Step next_step(std::int64_t offset, std::span<const std::byte> memory) {
  const std::int64_t skipped = offset % kBlockBytes;
  const std::int64_t bytes = std::ssize(memory);
  const bool in_phase =
      std::cmp_equal(reinterpret_cast<std::uintptr_t>(memory.data()) % kBlockBytes, skipped);
  if (in_phase && skipped == 0 && bytes >= kBlockBytes) {
    return {.bytes = bytes - bytes % kBlockBytes, .aligned = true, .skipped = 0};
  }
  const std::int64_t room = (in_phase ? kBlockBytes : kBounceBytes) - skipped;
  return {.bytes = std::min(bytes, room), .aligned = false, .skipped = skipped};
}

File create_nameless(const std::filesystem::path& folder) {
  std::error_code failure;
  std::filesystem::create_directories(folder, failure);
  if (failure) {
    throw InputError("cannot create the offload folder {}: {}; set nvme_path to a writable folder",
                     folder.string(), failure.message());
  }
  try {
    try {
      return {folder, O_TMPFILE | O_RDWR, 0600};
    } catch (const Error&) {
      // Network file systems have no O_TMPFILE.
      std::random_device random;
      File file(folder / fmt::format("shardrun-{:08x}{:08x}", random(), random()), O_CREAT | O_EXCL | O_RDWR,
                0600);
      ::unlink(file.path().c_str());
      return file;
    }
  } catch (const Error& error) {
    throw InputError("{}; set nvme_path to a writable folder", error.what());
  }
}

}  // namespace

ScratchFile::ScratchFile(const std::filesystem::path& folder, std::int64_t bytes, bool try_direct)
    : folder_(folder), file_(create_nameless(folder)) {
  reserve(std::max(whole_blocks(bytes), kBlockBytes));
  direct_ = try_direct && enable_direct();
  // Read-ahead would leave pages in the cache that no transfer drops.
  if (!direct_) ::posix_fadvise(file_.descriptor(), 0, 0, POSIX_FADV_RANDOM);
}

void ScratchFile::reserve(std::int64_t bytes) const {
  const auto refuse = [&](const std::string& cause) {
    throw InputError(
        "cannot reserve {} for offloaded state in {}: {}; make room or set nvme_path to another disk",
        format_bytes(bytes), folder_.string(), cause);
  };
  // Past this limit the kernel would end the process with a signal.
  rlimit limit{};
  if (::getrlimit(RLIMIT_FSIZE, &limit) == 0 && std::cmp_less(limit.rlim_cur, bytes)) {
    refuse(fmt::format("the file size limit (ulimit -f) is {}", format_bytes(limit.rlim_cur)));
  }
  // A reservation that fails first fills the disk, at the cost of whoever else is writing to it.
  std::error_code unknown;
  const auto space = std::filesystem::space(folder_, unknown);
  if (!unknown && space.capacity > 0 && std::cmp_less(space.available, bytes)) {
    refuse(fmt::format("the disk has only {} of space left", format_bytes(space.available)));
  }
  int result = EINTR;
  while (result == EINTR) result = ::posix_fallocate(file_.descriptor(), 0, bytes);
  if (result != 0) refuse(std::generic_category().message(result));
}

bool ScratchFile::enable_direct() const {
  const int descriptor = file_.descriptor();
  const int flags = ::fcntl(descriptor, F_GETFL);
  if (::fcntl(descriptor, F_SETFL, flags | O_DIRECT) != 0) return false;
  // Some file systems take the flag and refuse the transfer.
  Bounce probe;
  if (::pread(descriptor, probe.bytes.data(), kBlockBytes, 0) == kBlockBytes) return true;
  ::fcntl(descriptor, F_SETFL, flags);
  return false;
}

void ScratchFile::read(std::int64_t offset, std::span<std::byte> out) const {
  Bounce bounce;
  while (!out.empty()) {
    const Step step = next_step(offset, out);
    if (step.aligned) {
      read_blocks(offset, out.first(step.bytes));
    } else {
      read_blocks(offset - step.skipped,
                  std::span(bounce.bytes).first(whole_blocks(step.skipped + step.bytes)));
      std::copy_n(bounce.bytes.data() + step.skipped, step.bytes, out.data());
    }
    offset += step.bytes;
    out = out.subspan(step.bytes);
  }
}

void ScratchFile::write(std::int64_t offset, std::span<const std::byte> bytes) const {
  Bounce bounce;
  while (!bytes.empty()) {
    const Step step = next_step(offset, bytes);
    if (step.aligned) {
      write_blocks(offset, bytes.first(step.bytes));
    } else {
      const auto blocks = std::span(bounce.bytes).first(whole_blocks(step.skipped + step.bytes));
      if (step.bytes < std::ssize(blocks)) read_blocks(offset - step.skipped, blocks);
      std::copy_n(bytes.data(), step.bytes, blocks.data() + step.skipped);
      write_blocks(offset - step.skipped, blocks);
    }
    offset += step.bytes;
    bytes = bytes.subspan(step.bytes);
  }
}

void ScratchFile::read_blocks(std::int64_t offset, std::span<std::byte> out) const {
  try {
    file_.read_at(offset, out);
  } catch (const Error& error) {
    throw Error("short read of offloaded state: {}", error.what());
  }
  if (!direct_) ::posix_fadvise(file_.descriptor(), 0, 0, POSIX_FADV_DONTNEED);
}

void ScratchFile::write_blocks(std::int64_t offset, std::span<const std::byte> bytes) const {
  try {
    file_.write_at(offset, bytes);
    if (direct_) return;
    // Only clean pages can be dropped.
    file_.sync();
  } catch (const Error& error) {
    throw Error("short write of offloaded state: {}; check the disk or set nvme_path to another",
                error.what());
  }
  ::posix_fadvise(file_.descriptor(), 0, 0, POSIX_FADV_DONTNEED);
}

}  // namespace shardrun::offload
