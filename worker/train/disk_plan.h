#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "runtime/base/progress.h"

namespace shardrun::worker {

struct Workload;

/// What a job writes to its output folder, over all ranks. Headers and logs are not counted.
struct DiskPlan {
  std::int64_t checkpoint_bytes = 0;
  std::int64_t export_bytes = 0;
  /// These three are unset if they depend on a number of steps that is not known.
  std::optional<std::int64_t> checkpoints_kept;
  /// The checkpoints and the export that the job leaves.
  std::optional<std::int64_t> kept_bytes;
  /// An upper bound while the job runs.
  std::optional<std::int64_t> peak_bytes;
};

/// Throws InputError.
DiskPlan plan_disk(const Workload& workload, const Notify& notify);

/// One line for the user.
std::string describe(const DiskPlan& plan);

}  // namespace shardrun::worker
