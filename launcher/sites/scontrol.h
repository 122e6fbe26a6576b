#pragma once

#include <map>
#include <string>

#include "launcher/sites/site.h"
#include "launcher/system/this_host.h"

namespace shardrun::launcher {

using SlurmFields = std::map<std::string, std::string>;

/// What `scontrol show KIND NAME` says; empty if it fails.
SlurmFields describe_in_slurm(const std::string& kind, const std::string& name);

/// Whether a job that a signal has stopped should go back in the queue. A cancelled job gets the same
/// signal as one that is out of time, so only its state in Slurm tells them apart.
bool needs_requeue(const SlurmFields& job, int restarts);

/// Requeues the batch job if the scheduler stopped it, and says so on standard error.
void requeue_if_interrupted(const Ending& ending, const Environment& environment);

}  // namespace shardrun::launcher
