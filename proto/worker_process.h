#pragma once

#include <atomic>
#include <csignal>
#include <cstdint>
#include <vector>

#include "proto/worker_types.h"

/// What an agent gives a worker's process before the two can talk to the coordinator.
namespace shardrun::protocol {

inline constexpr const char* kAddressVariable = "SHARDRUN_COORDINATOR";
inline constexpr const char* kTokenVariable = "SHARDRUN_TOKEN";
inline constexpr const char* kGenerationVariable = "SHARDRUN_GENERATION";
inline constexpr const char* kRankVariable = "SHARDRUN_RANK";
/// Set for a program under `shardrun run`, which gets neither of the descriptors below.
inline constexpr const char* kProgramVariable = "SHARDRUN_PROGRAM";
/// For such a program: its agent's process id, the --log_dir if there is one, and --save_seconds.
inline constexpr const char* kAgentVariable = "SHARDRUN_AGENT_PID";
inline constexpr const char* kLogDirVariable = "SHARDRUN_LOG_DIR";
inline constexpr const char* kSaveSecondsVariable = "SHARDRUN_SAVE_SECONDS";

/// Each asks for a checkpoint and a stop: those that terminals, users and schedulers send to end a process,
/// but not a hangup under nohup. A worker starts with them blocked, so that one which arrives while it loads
/// its libraries waits for it.
inline std::vector<int> stop_signals() {
  std::vector<int> signals = {SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGPWR};
  struct sigaction hangup{};
  if (::sigaction(SIGHUP, nullptr, &hangup) != 0 || hangup.sa_handler != SIG_IGN) signals.push_back(SIGHUP);
  return signals;
}

inline sigset_t set_of(const std::vector<int>& signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : signals) sigaddset(&set, signal);
  return set;
}

inline sigset_t stop_signal_set() { return set_of(stop_signals()); }

/// Whether a stop signal is one that schedulers send as a warning that the whole job's time is running out.
inline bool is_warning(int signal) {
  return signal != 0 && signal != SIGINT && signal != SIGTERM && signal != SIGQUIT && signal != SIGHUP &&
         signal != SIGPWR;
}

/// Memory shared with the agent, which reads it after the worker's death: the last heartbeat can be
/// many steps old.
struct SharedPosition {
  std::atomic<Phase> phase = Phase::kStarting;
  std::atomic<std::int64_t> step = 0;

  Position load() const { return {.phase = phase, .step = step}; }
};

/// The file that holds the SharedPosition.
inline constexpr int kPositionDescriptor = 3;
/// A pipe from the agent, which the worker need only leave open. See the note "Lifeline".
inline constexpr int kLifelineDescriptor = 4;

}  // namespace shardrun::protocol
