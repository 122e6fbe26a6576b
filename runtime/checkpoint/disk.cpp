#include "runtime/checkpoint/disk.h"

#include <cerrno>
#include <system_error>

#include <fcntl.h>

#include "runtime/base/error.h"

namespace shardrun::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kSyncBytes = std::int64_t{256} << 20;

}  // namespace

void Disk::announce(std::string_view action, const fs::path& path) const {
  if (before_change_) before_change_(action, path);
}

void Disk::create_folder(const fs::path& folder) const {
  announce("create", folder);
  std::error_code failure;
  fs::create_directories(folder, failure);
  if (failure) throw Error("cannot create {}: {}", folder.string(), failure.message());
}

File Disk::create(const fs::path& path) const {
  announce("create", path);
  return {path, O_WRONLY | O_CREAT | O_EXCL};
}

void Disk::write(const File& file, std::int64_t offset, std::span<const std::byte> bytes) const {
  announce("write", file.path());
  file.write_at(offset, bytes);
}

void Disk::write_file(const fs::path& path, std::string_view content) const {
  const File file = create(path);
  write(file, 0, std::as_bytes(std::span(content)));
  sync(file, [](std::int64_t /*bytes*/) {});
}

void Disk::write_files(const fs::path& folder, const std::map<std::string, std::string>& files) const {
  for (const auto& [name, content] : files) {
    const fs::path path = folder / name;
    const bool nested = fs::path(name).has_parent_path();
    if (nested) create_folder(path.parent_path());
    write_file(path, content);
    if (nested) sync_names(path.parent_path());
  }
}

void Disk::sync(const File& file, const std::function<void(std::int64_t)>& synced) const {
  announce("sync", file.path());
  const std::int64_t size = file.size();
  for (std::int64_t end = kSyncBytes; end < size; end += kSyncBytes) {
    constexpr unsigned kFlags =
        SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    if (::sync_file_range(file.descriptor(), end - kSyncBytes, kSyncBytes, kFlags) != 0) {
      if (errno == ENOSYS || errno == EINVAL || errno == EOPNOTSUPP || errno == EINTR) break;
      // The kernel reports a failed write-back once, so the fsync below would not.
      file.fail("sync");
    }
    synced(end);
  }
  file.sync();
  synced(size);
}

void Disk::sync_names(const fs::path& folder) const {
  announce("sync", folder);
  sync_folder(folder);
}

void Disk::duplicate(const fs::path& from, const fs::path& to) const {
  announce("create", to);
  std::error_code failure;
  fs::create_hard_link(fs::canonical(from), to, failure);
  if (failure) fs::copy_file(from, to, failure);
  if (failure) throw Error("cannot copy {} to {}: {}", from.string(), to.string(), failure.message());
  File(to, O_RDONLY).sync();
  sync_names(to.parent_path());
}

void Disk::rename(const fs::path& from, const fs::path& to) const {
  announce("rename", from);
  std::error_code failure;
  fs::rename(from, to, failure);
  if (failure) throw Error("cannot rename {} to {}: {}", from.string(), to.string(), failure.message());
  sync_names(to.has_parent_path() ? to.parent_path() : ".");
}

void Disk::remove(const fs::path& path) const {
  std::error_code failure;
  if (fs::is_directory(fs::symlink_status(path, failure))) {
    for (const fs::directory_entry& entry : fs::directory_iterator(path, failure)) remove(entry.path());
  }
  announce("remove", path);
  fs::remove(path, failure);
  if (failure) throw Error("cannot remove {}: {}", path.string(), failure.message());
}

}  // namespace shardrun::checkpoint
