#pragma once

#include <chrono>

/// Lets a user's program finish its step and save when a stop signal comes straight to it, as from Slurm or
/// torchrun. Signals that the program handles or ignores are left alone. A worker of `shardrun train` needs
/// none of this, since its Control takes the signals on a thread of its own.
namespace shardrun::worker {

/// From now on a stop signal is only noted. It takes its usual effect after `patience`, unless
/// ignore_stop_signals() is called first, and at once if the job's agent sent it.
void defer_stop_signals(std::chrono::duration<double> patience);

/// The signal that has been noted, or 0.
int caught_stop_signal();

/// The process is stopping in good order. The agent can still end it, unless `from_the_agent_too`.
void ignore_stop_signals(bool from_the_agent_too);

/// The signals end the process again.
void restore_stop_signals();

bool program_handles(int signal);

}  // namespace shardrun::worker
