#pragma once

#include <chrono>
#include <string>
#include <variant>

#include "proto/worker_types.h"

namespace shardrun::launcher {

using Seconds = std::chrono::duration<double>;

/// Only time has passed.
struct Tick {};

struct AgentJoined {
  int node = 0;
};

struct AgentLost {
  int node = 0;
};

/// What an agent says of a worker's process, and the worker's first word.
struct Spawned {
  int pid = 0;
};
struct Suspended {
  bool suspended = true;
};
struct Joined {};

struct WorkerEvent {
  int generation = 0;
  int rank = 0;
  std::variant<Spawned, Suspended, protocol::Exit, Joined, protocol::Report> what;
};

struct SaveAsked {};

struct StopAsked {
  /// For the console: "SIGTERM".
  std::string source;
};

/// Ctrl-C. The first asks to stop, the second quits.
struct Interrupted {};

/// An action could not be carried out.
struct CoordinatorFailed {
  std::string cause;
};

using Event = std::variant<Tick, AgentJoined, AgentLost, WorkerEvent, SaveAsked, StopAsked, Interrupted,
                           CoordinatorFailed>;

}  // namespace shardrun::launcher
