#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "runtime/base/files.h"

namespace shardrun::checkpoint {

/// Every change that a save makes on disk goes through here, so that tests can stop it at each one.
/// A failure is an Error that names the path.
class Disk {
 public:
  using Hook = std::function<void(std::string_view action, const std::filesystem::path& path)>;

  Disk() = default;
  explicit Disk(Hook before_change) : before_change_(std::move(before_change)) {}

  /// Creates the folder and its parents. It may exist already.
  void create_folder(const std::filesystem::path& folder) const;
  File create(const std::filesystem::path& path) const;
  void write(const File& file, std::int64_t offset, std::span<const std::byte> bytes) const;
  /// Writes a whole new file and syncs it.
  void write_file(const std::filesystem::path& path, std::string_view content) const;
  /// The same for each of `files`, whose names are below `folder`.
  void write_files(const std::filesystem::path& folder,
                   const std::map<std::string, std::string>& files) const;
  /// Syncs the file in parts and calls `synced` with the bytes so far, so that a slow disk does not look like
  /// a hang.
  void sync(const File& file, const std::function<void(std::int64_t)>& synced) const;
  void sync_names(const std::filesystem::path& folder) const;
  /// A hard link to what `from` names, or a copy where there can be none. Durable when it returns.
  void duplicate(const std::filesystem::path& from, const std::filesystem::path& to) const;
  /// Durable when it returns.
  void rename(const std::filesystem::path& from, const std::filesystem::path& to) const;
  /// Removes a file or a whole folder, which may be gone already. Links are removed, never followed.
  void remove(const std::filesystem::path& path) const;

 private:
  void announce(std::string_view action, const std::filesystem::path& path) const;

  Hook before_change_;
};

}  // namespace shardrun::checkpoint
