#pragma once

#include <filesystem>
#include <string>

#include "worker/train/checkpoints/training_settings.h"

namespace shardrun::worker {

/// The key with which the job asks for another start than the folder's newest checkpoint; null if it has
/// none.
const char* start_key(const config::Job& job);

/// The output folder's note of how its latest run was started, and whether it has finished. It tells a
/// command that is run again, by a person or by Slurm, from one that asks for a new start.
class RunRecord {
 public:
  /// Reads what the last job left.
  explicit RunRecord(const config::Job& job);

  /// False in a new folder, in one of the first release, and in a copy without hidden files.
  bool exists() const { return !earlier_.empty(); }
  /// Slurm has started this job's script again since it last trained here.
  bool requeued() const;
  /// The folder's run began with this job's overwrite_output_dir and resume_from_checkpoint, which have so
  /// done their work, and it is unfinished or requeued.
  bool awaits_this_command() const;

  /// Makes the folder that of the generation with this token. A job that only goes on with an unfinished run
  /// leaves on record how that began.
  void begin(const std::string& token, bool continues_here);
  void finish();
  /// Throws Error if the folder has been deleted or taken over since begin(). Safe from any thread.
  void check_folder() const;

 private:
  bool left_unfinished() const;

  const config::Job& job_;
  const std::filesystem::path file_;
  const RunFacts earlier_;
  RunFacts own_;
};

/// The strings of a JSON object; none if the file is missing or is something else.
RunFacts read_strings(const std::filesystem::path& file);
void write_strings(const std::filesystem::path& file, const RunFacts& strings);

}  // namespace shardrun::worker
