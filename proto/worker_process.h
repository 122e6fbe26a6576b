#pragma once

#include <array>
#include <atomic>
#include <csignal>
#include <cstdint>

#include "proto/worker_types.h"

/// What an agent gives a worker's process before the two can talk to the coordinator.
namespace shardrun::protocol {

inline constexpr const char* kAddressVariable = "SHARDRUN_COORDINATOR";
inline constexpr const char* kTokenVariable = "SHARDRUN_TOKEN";
inline constexpr const char* kGenerationVariable = "SHARDRUN_GENERATION";
inline constexpr const char* kRankVariable = "SHARDRUN_RANK";
/// Set for a program under `shardrun run`, which gets neither of the descriptors below.
inline constexpr const char* kProgramVariable = "SHARDRUN_PROGRAM";

/// Each asks for a checkpoint and a stop. A worker starts with them blocked, so that one which
/// arrives while it loads its libraries waits for it.
inline constexpr std::array kStopSignals = {SIGINT, SIGTERM, SIGUSR1};

inline sigset_t stop_signal_set() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : kStopSignals) sigaddset(&signals, signal);
  return signals;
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
