#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace shardrun::checkpoint {

/// What a run may do with a model's file that is in the way of its export.
enum class Claim {
  /// The file is somebody else's, so a job or an export that would replace it is refused.
  kNone,
  /// The run goes on beside it, and its export sets the file aside.
  kSetAside,
  /// The run wrote it, or was told to overwrite it.
  kReplace,
};

/// One run's claims on model files. It knows a file by name and content, so folders may be moved or copied,
/// and exports hold nothing of ours. It is kept in the run's output folder, and only ever grows.
class FileClaims {
 public:
  /// No claims, and those that are added are not stored on disk.
  FileClaims() = default;
  FileClaims(const std::filesystem::path& output_dir, const std::string& run_id);

  Claim claim_on(const std::filesystem::path& folder, const std::string& name) const;
  /// The run has written these files, and may replace them wherever they go.
  void add_written(const std::filesystem::path& folder, const std::vector<std::string>& names);
  /// A claim on the files in this folder alone, and on no copy of them.
  void add(Claim claim, const std::filesystem::path& folder, const std::vector<std::string>& names);

 private:
  std::string place_of(const std::filesystem::path& folder) const;
  /// If the file cannot be written, the claims last only as long as this object, which loses nothing.
  void append(Claim claim, const std::string& place, const std::filesystem::path& folder,
              const std::vector<std::string>& names);

  std::filesystem::path output_dir_;
  std::filesystem::path file_;
  /// The key is the folder that the claim applies to, then the file's size, checksum and name.
  std::map<std::string, Claim> claims_;
};

/// False if either is missing.
bool same_content(const std::filesystem::path& a, const std::filesystem::path& b);

}  // namespace shardrun::checkpoint
