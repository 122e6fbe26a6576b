#pragma once

#include <map>
#include <string>

#include "launcher/sites/site.h"
#include "launcher/system/this_host.h"

/// What the launcher asks of Slurm's controller, through scontrol and scancel.
namespace shardrun::launcher {

using SlurmFields = std::map<std::string, std::string>;

/// What `scontrol show KIND NAME` says; empty if it fails.
SlurmFields describe_in_slurm(const std::string& kind, const std::string& name);

/// Whether a job that a signal has stopped should go back in the queue. A cancelled job gets the same
/// signal as one that is out of time, so only its state in Slurm tells them apart.
bool needs_requeue(const SlurmFields& job, int restarts);

/// Requeues the batch job if the scheduler stopped it, and says so on standard error.
void requeue_if_interrupted(const Ending& ending, const Environment& environment);

/// Slurm lets a step's other tasks run on when one has exited. If that one met bad input before it could join
/// the job, they would hold their nodes until join_timeout, so it signals them. Does nothing unless this
/// process is one of several tasks. Blocks for a few seconds, and may not return.
void raise_step_alarm(const Environment& environment);

/// From now on, the alarm ends this process as bad input does. Any other process ignores it.
void listen_for_step_alarm();

}  // namespace shardrun::launcher
