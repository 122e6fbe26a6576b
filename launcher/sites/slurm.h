#pragma once

#include <optional>
#include <string>

#include "launcher/sites/site.h"
#include "launcher/system/this_host.h"

/// Jobs under Slurm. `workers` is the user's nproc_per_node, or 0. Every function throws InputError.
namespace shardrun::launcher {

/// Empty outside Slurm.
std::string slurm_job(const Environment& environment);

/// "JOB.STEP" if srun started this process as a task; unset in a batch script or an interactive shell.
std::optional<std::string> slurm_step(const Environment& environment);

/// This task's part in a job of all the step's tasks.
Site site_in_step(const config::ClusterConfig& cluster, int workers, const Environment& environment);

/// This process coordinates, and starts an agent on each other node of the allocation with srun.
Site site_in_allocation(const config::ClusterConfig& cluster, const Environment& environment);

}  // namespace shardrun::launcher
