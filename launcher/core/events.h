#pragma once

#include <chrono>
#include <string>
#include <variant>
#include <vector>

#include "proto/agent_types.h"
#include "proto/worker_types.h"

namespace shardrun::launcher {

using Seconds = std::chrono::duration<double>;

/// Only time has passed.
struct Tick {};

/// Each connection of an agent has a number of its own.
struct AgentJoined {
  int agent = 0;
  protocol::Application application;
};

/// Its stream has closed. Its workers may live on until its lease ends.
struct AgentLost {
  int agent = 0;
};

/// The agent and its workers have ended by now, wherever they are.
struct LeaseEnded {
  int agent = 0;
};

struct AgentChecked {
  int agent = 0;
  int round = 0;
  std::vector<protocol::Finding> findings;
};

/// A stop signal has come to a remote agent.
struct AgentSignalled {
  int agent = 0;
  int signal = 0;
};

struct SparePort {
  int agent = 0;
  int port = 0;
};

/// The command that was to start a listed host's agent has ended.
struct StarterEnded {
  int node_rank = 0;
  std::string cause;
};

/// An agent reports Spawned and Suspended. Joined is a worker's own first message.
struct Spawned {
  int pid = 0;
};
struct Suspended {
  bool suspended = true;
};
struct Joined {};
/// Its stream has closed.
struct Left {};

struct WorkerEvent {
  int generation = 0;
  int rank = 0;
  std::variant<Spawned, Suspended, protocol::Exit, Joined, Left, protocol::Report> what;
};

struct SaveAsked {};

struct StopAsked {
  /// For the console: "SIGTERM".
  std::string source;
  /// If a signal asked.
  int signal = 0;
};

/// Ctrl-C. The first asks to stop, the second quits.
struct Interrupted {};

/// An action could not be carried out, or the job has lost its folder.
struct CoordinatorFailed {
  std::string cause;
};

using Event = std::variant<Tick, AgentJoined, AgentLost, LeaseEnded, AgentChecked, AgentSignalled, SparePort,
                           StarterEnded, WorkerEvent, SaveAsked, StopAsked, Interrupted, CoordinatorFailed>;

}  // namespace shardrun::launcher
