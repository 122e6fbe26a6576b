#include "launcher/output/folder_claim.h"

#include <cerrno>
#include <ranges>
#include <tuple>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/base/error.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kRoomBytes = 64 << 10;

/// Whether the file's path still leads to it. An error that may pass, such as EIO, counts as yes.
bool still_has_its_name(const File& file) {
  struct stat opened{};
  struct stat named{};
  if (::fstat(file.descriptor(), &opened) != 0 || ::stat(file.path().c_str(), &named) != 0)
    return errno != ENOENT && errno != ENOTDIR && errno != ESTALE;
  return opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

/// Ignores a full disk, which the next write that matters will report.
void write_if_possible(const File& file, const std::string& text) {
  std::ignore = ::pwrite(file.descriptor(), text.data(), text.size(), 0);
}

}  // namespace

// Open-file-description locks work over NFS, and unlike flock can be tested without being taken.
bool is_claimed(const fs::path& output_dir) {
  try {
    const File file(ControlFiles(output_dir).lock, O_RDONLY);
    struct flock whole{.l_type = F_RDLCK, .l_whence = SEEK_SET};
    // On a file system without locks, the file's existence must do.
    return ::fcntl(file.descriptor(), F_OFD_GETLK, &whole) != 0 || whole.l_type != F_UNLCK;
  } catch (const Error&) {
    return false;
  }
}

FolderClaim::FolderClaim(const fs::path& output_dir) : output_dir_(output_dir), files_(output_dir) {
  try {
    create_folder(files_.folder);
    create_folder(log_folder(output_dir));
    lock();
    write_if_possible(*lock_, std::string(kRoomBytes, '\n'));
    for (const int rank : ranks_with_logs(log_folder(output_dir))) {
      std::error_code ignored;
      log_sizes_[rank] = fs::file_size(log_file(log_folder(output_dir), rank), ignored);
    }
  } catch (const InputError&) {
    throw;
  } catch (const Error& error) {
    remove_created_folders();
    throw InputError("output_dir {} is not usable: {}; choose a folder that you can write to",
                     output_dir.string(), error.what());
  }
}

FolderClaim::~FolderClaim() {
  if (!is_held()) return;
  std::error_code ignored;
  if (!keep_) restore_logs();
  if (keep_ || !inherited_) fs::remove(files_.lock, ignored);
  lock_.reset();
  if (!keep_) remove_created_folders();
}

bool FolderClaim::is_held() const {
  if (!lost_ && !still_has_its_name(*lock_)) lost_ = true;
  return !lost_;
}

void FolderClaim::free_room() const { std::ignore = ::ftruncate(lock_->descriptor(), 0); }

void FolderClaim::leave_word(const std::string& text) const {
  free_room();
  write_if_possible(*lock_, text);
}

void FolderClaim::create_folder(const fs::path& folder) {
  std::error_code failure;
  if (folder.empty() || fs::is_directory(folder, failure)) return;
  if (fs::exists(folder, failure)) throw Error("{} is a file", folder.string());
  create_folder(folder.parent_path());
  if (fs::create_directory(folder, failure)) created_folders_.push_back(folder);
  if (failure) throw Error("cannot create {}: {}", folder.string(), failure.message());
}

void FolderClaim::lock() {
  // A job that ends removes the file, perhaps between our opening and locking it.
  do {
    inherited_ = fs::exists(files_.lock);
    lock_.emplace(files_.lock, O_RDWR | O_CREAT);
    struct flock whole{.l_type = F_WRLCK, .l_whence = SEEK_SET};
    if (::fcntl(lock_->descriptor(), F_OFD_SETLK, &whole) == 0) continue;
    if (errno == EAGAIN || errno == EACCES) {
      throw InputError(
          "output_dir {0} is in use by a running job; choose another folder, or end that job with "
          "`shardrun stop {0}`",
          output_dir_.string());
    }
    if (inherited_) {
      throw InputError(
          "output_dir {} may be in use: its file system has no locks; if no job runs there, delete {}",
          output_dir_.string(), files_.lock.string());
    }
  } while (!still_has_its_name(*lock_));
}

void FolderClaim::restore_logs() const {
  std::error_code ignored;
  for (const int rank : ranks_with_logs(log_folder(output_dir_))) {
    const fs::path file = log_file(log_folder(output_dir_), rank);
    if (log_sizes_.contains(rank)) {
      fs::resize_file(file, log_sizes_.at(rank), ignored);
    } else {
      fs::remove(file, ignored);
    }
  }
}

/// Leaves those that are not empty.
void FolderClaim::remove_created_folders() const {
  std::error_code ignored;
  for (const fs::path& folder : std::views::reverse(created_folders_)) fs::remove(folder, ignored);
}

}  // namespace shardrun::launcher
