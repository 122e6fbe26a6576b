#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/output/own_files.h"
#include "runtime/base/files.h"

namespace shardrun::launcher {

/// Whether a living coordinator has the folder.
bool is_claimed(const std::filesystem::path& output_dir);

/// One job's hold on an output folder, by a lock that the kernel drops when the process dies.
/// Unless keep() is called, the folder is put back as it was found: a refused job leaves no trace.
class FolderClaim {
 public:
  /// Creates the folder and its folder of logs. Throws InputError, also if another job has it.
  explicit FolderClaim(const std::filesystem::path& output_dir);
  FolderClaim(const FolderClaim&) = delete;
  FolderClaim& operator=(const FolderClaim&) = delete;
  ~FolderClaim();

  void keep() { keep_ = true; }

  /// False for good once the lock file, or a folder above it, has been deleted, moved or replaced. The path
  /// may then be another job's. Safe from any thread.
  bool is_held() const;

  /// Empties the lock file. Its filler reserves space, so that a job can record its end on a full disk.
  void free_room() const;
  /// After the claim is lost, writes `text` to the lock file, which is still open wherever it was moved to.
  void leave_word(const std::string& text) const;

 private:
  void create_folder(const std::filesystem::path& folder);
  void lock();
  void restore_logs() const;
  void remove_created_folders() const;

  std::filesystem::path output_dir_;
  ControlFiles files_;
  std::optional<File> lock_;
  std::vector<std::filesystem::path> created_folders_;
  std::map<int, std::uintmax_t> log_sizes_;
  /// The lock file was there already. It is the only sign that the last job was killed, so a job that is
  /// refused must leave it.
  bool inherited_ = false;
  bool keep_ = false;
  mutable std::atomic<bool> lost_ = false;
};

}  // namespace shardrun::launcher
