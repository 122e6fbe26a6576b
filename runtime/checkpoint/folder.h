#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/checkpoint/disk.h"

namespace shardrun::checkpoint {

enum class Owner { kShardrun, kTrainer, kUnknown };

/// Judged by the names in the folder, so a damaged checkpoint is still ours.
Owner owner_of(const std::filesystem::path& checkpoint);

/// Whether a folder of any name has a manifest and shards.
bool is_checkpoint(const std::filesystem::path& folder);

/// False when either does not exist.
bool same_folder(const std::filesystem::path& a, const std::filesystem::path& b);

/// Something named checkpoint-STEP.
struct Entry {
  std::int64_t step = 0;
  std::filesystem::path path;
  Owner owner = Owner::kUnknown;
};

/// The checkpoints in an output folder. A folder has the name checkpoint-STEP only while it is whole:
/// it is renamed after being written, and before being deleted. One process at a time may change it.
class OutputFolder {
 public:
  explicit OutputFolder(std::filesystem::path path, Disk disk = {});

  const std::filesystem::path& path() const { return path_; }
  const Disk& disk() const { return disk_; }
  std::filesystem::path checkpoint(std::int64_t step) const;
  /// A hidden name for unfinished work.
  std::filesystem::path partial(std::string_view what, std::string_view token) const;

  /// Newest first; none if the folder does not exist.
  std::vector<Entry> entries() const;

  /// Gives a whole and synced `partial` its name.
  void publish(const std::filesystem::path& partial, std::int64_t step) const;
  /// Of our checkpoints before `step`, removes the temporary ones, and all beyond the newest `keep` whole
  /// ones unless that is 0. `pruned_step` is that of the call before, which spares reading them all again.
  /// That of step `best` always stays. It counts as one of `keep`, but does not displace the newest.
  void prune(std::int64_t step, std::int64_t keep, std::int64_t pruned_step,
             std::optional<std::int64_t> best) const;
  /// What somebody has added to a checkpoint of ours stays, in kept-from-checkpoint-STEP.
  void remove(const Entry& entry) const;
  void remove_if_temporary(const Entry& entry) const;
  /// Leaves only the weights in those checkpoints before `step` that have the optimizer's state in files of
  /// its own.
  void drop_moments(std::int64_t step) const;
  /// `name` in this folder, with a number added if it is taken.
  std::filesystem::path free_name(const std::string& name) const;
  /// Renames it to REASON-checkpoint-STEP, where it is neither continued, pruned nor in the way.
  std::filesystem::path set_aside(const std::filesystem::path& checkpoint, std::string_view reason) const;
  /// Removes what killed processes left, of the kinds that begin with `what`.
  void remove_partials(std::string_view what = "") const;

 private:
  std::filesystem::path path_;
  Disk disk_;
};

}  // namespace shardrun::checkpoint
