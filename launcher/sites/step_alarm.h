#pragma once

#include "launcher/system/this_host.h"

/// Slurm lets a step's other tasks run on when one has exited. If that one met bad input before it could join
/// the job, they would hold their nodes until join_timeout, so it signals them. Any process that has not
/// asked to hear the signal ignores it.
namespace shardrun::launcher {

/// From now on, the alarm ends this process as bad input does.
void listen_for_step_alarm();

/// Does nothing unless this process is one of several tasks. Blocks for a few seconds, and may not return.
void raise_step_alarm(const Environment& environment);

}  // namespace shardrun::launcher
