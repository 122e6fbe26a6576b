#pragma once

#include <string>

#include "worker/train/workload.h"

namespace shardrun::worker {

/// Leaves in the output folder what the job's trackers record beside its metrics: the resolved settings and
/// the model's configuration. `run_id` is empty for a job that does not train. A failure is only noted.
void write_tracker_settings(const Workload& workload, const std::string& run_id, const Notify& notify);

}  // namespace shardrun::worker
