#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/config/resolve.h"

namespace shardrun::worker {

/// Strings by name, as a checkpoint's manifest and the record of an export keep them.
using RunFacts = std::map<std::string, std::string>;

std::string fact(const RunFacts& facts, const std::string& name, std::string_view if_absent = "unrecorded");

/// Those whose names begin with `prefix`, by the rest of their names.
RunFacts facts_under(const RunFacts& facts, std::string_view prefix);

/// As checkpoints have it.
std::string optimizer_name(const config::Job& job);

/// What a command asks of training, apart from the model and the rows: the optimizer, the schedule, the
/// length, the batch and the precision. Where the job runs and what it reports are no part of it.
class TrainingSettings {
 public:
  enum class Length { kCounts, kIgnored };
  /// The batch as it was written. The name is in checkpoints, so it must not change.
  static constexpr const char* kWrittenBatch = "written_batch";

  TrainingSettings(const config::JobSource& source, const config::Job& job, int world_size);

  /// `global_batch` is the one that the run really has.
  void add_to(RunFacts& facts, std::int64_t global_batch) const;
  /// False for the facts of a release that kept no settings.
  static bool are_in(const RunFacts& facts);

  /// Such as "learning_rate was 0.01 and is now 0.1". A batch that follows only from another number of ranks
  /// is no change.
  std::vector<std::string> changes_from(const RunFacts& earlier, Length length = Length::kCounts) const;

 private:
  /// Those that are not the default.
  std::map<std::string, std::string> values_;
  /// What the settings alone give at this world size.
  std::int64_t global_batch_ = 0;
  std::string written_batch_;
};

}  // namespace shardrun::worker
