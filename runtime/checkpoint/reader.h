#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "runtime/base/progress.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/safetensors.h"

namespace shardrun::checkpoint {

/// A checkpoint on disk, addressed by name, slot and element range whatever layout wrote it.
class Reader {
 public:
  /// Reads the manifest alone, and throws as read_manifest does.
  explicit Reader(std::filesystem::path folder);

  const std::filesystem::path& folder() const { return folder_; }
  const Manifest& manifest() const { return manifest_; }

  /// Throws an Error that names a file which is missing or has another size than recorded.
  void check_sizes() const;
  /// Reads this rank's share of the files, and throws an Error that names a damaged one.
  void verify(int rank, int world_size, const Progress& progress) const;

  /// Reads any range, even one that spans several shards. It is thread-safe.
  void read(const StateRange& range, std::span<float> out) const;
  Attachments attachments() const;

 private:
  struct Piece {
    const FileRecord* file;
    const StateRange* range;
  };

  std::shared_ptr<const SafetensorsReader> open(const FileRecord& shard) const;

  std::filesystem::path folder_;
  Manifest manifest_;
  /// By parameter and slot, then by the element after the piece's last.
  std::map<std::pair<std::string, std::string>, std::map<std::int64_t, Piece>> pieces_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, std::shared_ptr<const SafetensorsReader>> open_shards_;
};

/// Throws unless the file is in `folder` with its recorded size.
void check_size(const std::filesystem::path& folder, const FileRecord& file);

}  // namespace shardrun::checkpoint
