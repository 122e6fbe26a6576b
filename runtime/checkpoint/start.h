#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "runtime/base/progress.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/group.h"
#include "runtime/checkpoint/reader.h"

namespace shardrun::checkpoint {

struct StartOptions {
  /// A checkpoint or another output folder to start from, in place of this folder's newest.
  std::filesystem::path resume_from;
  bool overwrite = false;
  /// This job, or the same command before it, has trained here, so the folder's checkpoints are its own work.
  bool restarted = false;
};

/// Where a job begins, and what must then leave its output folder. The lists are rank 0's alone.
struct Start {
  /// Verified; null when the job starts afresh.
  std::unique_ptr<const Reader> checkpoint;
  std::vector<Entry> damaged;
  /// The checkpoints that no longer belong to the run, because resume_from takes it elsewhere.
  std::vector<Entry> superseded;
  std::vector<Entry> overwritten;
};

/// The checkpoint at `path`, or the newest good one if that is an output folder. The ranks share the
/// verification, and name each damaged one. Throws InputError when there is none.
std::unique_ptr<const Reader> open_newest(const std::filesystem::path& path, Group& group,
                                          const Progress& progress, const Notify& notify);

/// Decides where the job begins, and changes nothing on disk. Throws InputError when the folder has
/// checkpoints but no good one.
Start find_start(const OutputFolder& folder, const StartOptions& options, Group& group,
                 const Progress& progress, const Notify& notify);

/// Leaves the start as the folder's newest checkpoint, or the folder with none. Rank 0 calls it before
/// any rank saves. Only what is overwritten is deleted; the rest is set aside.
void prepare_folder(const OutputFolder& folder, const Start& start, const Notify& notify);

}  // namespace shardrun::checkpoint
