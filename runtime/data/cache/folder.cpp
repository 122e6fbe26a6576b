#include "runtime/data/cache/folder.h"

#include <array>
#include <cerrno>
#include <chrono>
#include <optional>
#include <thread>

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

namespace shardrun::data {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr auto kKeptUnused = std::chrono::days(14);
constexpr auto kFirstPause = 2ms;
constexpr auto kLongestPause = 200ms;
/// The start of every name here, in a folder that may hold the user's own files.
constexpr std::string_view kPrefix = "shardrun-rows";

/// What the writer leaves in the lock file for those that wait.
struct Report {
  std::int64_t done = 0;
  std::int64_t total = 0;
  std::array<char, 200> what{};
};

std::optional<File> try_open(const fs::path& path, int flags) {
  try {
    return File(path, flags | O_NOFOLLOW | O_NONBLOCK, 0600);
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::shared_ptr<const RowFile> try_map(const fs::path& path) {
  std::optional<File> file = try_open(path, O_RDONLY);
  if (!file) return nullptr;
  // Both keep the sweep away. On NFS, a file that another host removes cannot be read any more.
  ::flock(file->descriptor(), LOCK_SH);
  ::futimens(file->descriptor(), nullptr);
  return RowFile::map(std::move(*file));
}

std::shared_ptr<const RowFile> map_new(File file) {
  const fs::path path = file.path();
  if (auto rows = RowFile::map(std::move(file))) return rows;
  throw StorageError("{} does not hold what was written to it", path.string());
}

/// Removes the subject's other versions, what killed writers left, and what has long been unused.
void sweep(const fs::path& folder, const std::string& subject) {
  std::error_code failure;
  for (fs::directory_iterator entry(folder, failure), end; !failure && entry != end;
       entry.increment(failure)) {
    const std::string name = entry->path().filename().string();
    if (!name.starts_with(kPrefix)) continue;
    std::error_code gone;
    const fs::file_time_type used = entry->last_write_time(gone);
    if (gone || (!name.starts_with(subject + "-") && fs::file_time_type::clock::now() - used < kKeptUnused))
      continue;
    const std::optional<File> file = try_open(entry->path(), O_RDWR);
    if (file && ::flock(file->descriptor(), LOCK_EX | LOCK_NB) == 0) ::unlink(entry->path().c_str());
  }
}

std::shared_ptr<const RowFile> write_and_publish(const fs::path& path, const File& lock,
                                                 const WriteRows& write, const Progress& progress) {
  File file = create_unique(path);
  const absl::Cleanup remove_partial = [partial = file.path()] { ::unlink(partial.c_str()); };
  ::flock(file.descriptor(), LOCK_SH);
  write(file, [&](std::string_view what, std::int64_t done, std::int64_t total) {
    Report report{done, total};
    what.copy(report.what.data(), report.what.size() - 1);
    std::ignore = ::pwrite(lock.descriptor(), &report, sizeof report, 0);
    progress(what, done, total);
  });
  // Without this, a power cut could leave the name on a file with holes.
  file.sync();
  std::shared_ptr<const RowFile> published =
      ::rename(file.path().c_str(), path.c_str()) == 0 ? try_map(path) : nullptr;
  return published ? published : map_new(std::move(file));
}

void relay(const File& lock, const Progress& progress) {
  Report report;
  if (::pread(lock.descriptor(), &report, sizeof report, 0) != sizeof report) return;
  report.what.back() = '\0';
  progress(report.what.data(), report.done, report.total);
}

}  // namespace

std::shared_ptr<const RowFile> cached_rows(const fs::path& folder, const CacheKey& key, bool afresh,
                                           const WriteRows& write, const Progress& progress) {
  const std::string subject = fmt::format("{}-{:016x}", kPrefix, key.subject);
  const fs::path path = folder / fmt::format("{}-{:016x}", subject, key.version);
  std::error_code failure;
  // With `afresh`, the file is stale until its name has been seen to be free; a later one is new.
  bool stale = afresh;
  const auto try_cached = [&] {
    stale = stale && fs::exists(path, failure);
    return stale ? nullptr : try_map(path);
  };
  for (auto pause = kFirstPause;; pause = std::min(2 * pause, kLongestPause)) {
    if (auto rows = try_cached()) return rows;
    fs::create_directories(folder, failure);
    const std::optional<File> lock = try_open(folder / (subject + ".lock"), O_RDWR | O_CREAT);
    if (!lock)
      throw StorageError("cannot write in {}{}", folder.string(), failure ? ": " + failure.message() : "");
    // Where the file system has no locks, every process writes, and the last one's file stays.
    if (::flock(lock->descriptor(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) {
      const absl::Cleanup remove_lock = [&] { ::unlink(lock->path().c_str()); };
      if (auto rows = try_cached()) return rows;
      sweep(folder, subject);
      if (stale && fs::exists(path, failure)) break;
      return write_and_publish(path, *lock, write, progress);
    }
    relay(*lock, progress);
    std::this_thread::sleep_for(pause);
  }
  // Another process is reading the old file, and on NFS could not go on if it were replaced.
  return uncached_rows(write, progress);
}

std::shared_ptr<const RowFile> uncached_rows(const WriteRows& write, const Progress& progress) {
  std::error_code failure;
  const fs::path folder = fs::temp_directory_path(failure);
  File file = create_unnamed(failure ? "/tmp" : folder);
  write(file, progress);
  return map_new(std::move(file));
}

}  // namespace shardrun::data
