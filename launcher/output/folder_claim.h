#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <vector>

#include "runtime/base/files.h"

namespace shardrun::launcher {

/// The coordinator's own files in an output folder.
struct ControlFiles {
  explicit ControlFiles(const std::filesystem::path& output_dir) : folder(output_dir / ".shardrun") {}

  std::filesystem::path folder;
  std::filesystem::path lock = folder / "lock";
  std::filesystem::path contact = folder / "contact";
  std::filesystem::path marker = folder / "marker";
  std::filesystem::path status = folder / "status.json";
};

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
  bool keep_ = false;
};

}  // namespace shardrun::launcher
