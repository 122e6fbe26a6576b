#include "runtime/hub/cache.h"

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <fstream>
#include <thread>

#include <fcntl.h>
#include <sys/file.h>

#include "runtime/base/error.h"

namespace shardrun::hub {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

std::string folder_name(std::string id) {
  if (const std::size_t slash = id.find('/'); slash != std::string::npos) id.replace(slash, 1, "--");
  return "models--" + id;
}

void link(const fs::path& blob, const fs::path& pointer) {
  fs::create_directories(pointer.parent_path());
  if (fs::exists(pointer)) return;
  std::error_code failure;
  // What is left of a link whose blob was deleted.
  fs::remove(pointer, failure);
  fs::create_symlink(blob.lexically_relative(pointer.parent_path()), pointer, failure);
  // Some file systems have no symbolic links.
  if (failure && !fs::exists(pointer)) fs::rename(blob, pointer);
}

}  // namespace

Cache::Cache(const fs::path& root, const std::string& id)
    : folder_(fs::absolute(root) / folder_name(id)),
      locks_(fs::absolute(root) / ".locks" / folder_name(id)) {}

std::optional<std::string> Cache::commit_of(const std::string& revision) const {
  if (is_commit(revision)) return revision;
  std::string commit;
  std::ifstream(folder_ / "refs" / revision) >> commit;
  return is_plain_name(commit) ? std::optional(commit) : std::nullopt;
}

fs::path Cache::snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }

bool Cache::known_absent(const std::string& commit, const std::string& name) const {
  return fs::exists(folder_ / ".no_exist" / commit / name);
}

void Cache::note_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) == commit) return;
  const fs::path ref = folder_ / "refs" / revision;
  std::error_code ignored;
  fs::create_directories(ref.parent_path(), ignored);
  try {
    write_file_atomically(ref, commit);
  } catch (const Error&) {
    return;
  }
}

void Cache::note_absent(const std::string& commit, const std::string& name, bool absent) const {
  const fs::path mark = folder_ / ".no_exist" / commit / name;
  std::error_code ignored;
  if (absent) {
    fs::create_directories(mark.parent_path(), ignored);
    const std::ofstream created(mark);
  } else {
    fs::remove(mark, ignored);
  }
}

void Cache::add(const std::string& commit, const std::string& name, const std::string& etag,
                const std::function<void(const File& partial)>& complete,
                const std::function<void(std::int64_t bytes)>& waiting) const {
  const fs::path blob = folder_ / "blobs" / etag;
  const fs::path partial = blob.string() + ".incomplete";
  fs::create_directories(blob.parent_path());
  fs::create_directories(locks_);
  const File lock(locks_ / (etag + ".lock"), O_RDWR | O_CREAT);
  std::error_code failure;
  // On a file system without locks all go ahead. They write the same bytes to the same offsets.
  while (::flock(lock.descriptor(), LOCK_EX | LOCK_NB) != 0 && (errno == EWOULDBLOCK || errno == EINTR)) {
    const std::uintmax_t size = fs::file_size(partial, failure);
    waiting(failure ? 0 : static_cast<std::int64_t>(size));
    std::this_thread::sleep_for(50ms);
  }
  if (fs::exists(snapshot(commit) / name)) return;
  if (!fs::exists(blob)) {
    const File file(partial, O_WRONLY | O_CREAT);
    complete(file);
    file.sync();
    fs::rename(partial, blob, failure);
    if (!fs::exists(blob)) throw Error("cannot create {}: {}", blob.string(), failure.message());
  }
  link(blob, snapshot(commit) / name);
}

bool is_plain_name(std::string_view name) {
  const auto plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
  return name.find_first_not_of('.') != std::string_view::npos && std::ranges::all_of(name, plain);
}

bool stays_inside(const fs::path& name) {
  return name.has_filename() && name.is_relative() && name.native().find('\0') == std::string::npos &&
         std::ranges::none_of(name, [](const fs::path& part) { return part == ".." || part == "."; });
}

bool is_commit(std::string_view revision) {
  return revision.size() == 40 && revision.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace shardrun::hub
