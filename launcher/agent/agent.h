#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "launcher/core/actions.h"
#include "proto/agent_types.h"

namespace shardrun::launcher {

/// An address of a job's coordinator, with a token that it may accept.
struct Door {
  std::string host;
  int port = 0;
  std::string token;
};

struct AgentOptions {
  /// What the agent tells the coordinator about itself. Its address is added once it has connected.
  protocol::Application application;
  std::optional<protocol::Program> program;
  std::filesystem::path worker_program;
  /// Advertised in place of the address that reaches the coordinator.
  std::string local_address;
  /// Whether other agents may need to reach it, and from other hosts.
  bool has_peers = true;
  bool open_to_network = true;
  /// Whether the user sees the agent's own output. If not, a program's output goes to the coordinator.
  bool has_console = true;
  /// See Site::shares_console.
  bool shares_console = false;
};

/// The result of one attempt to join a job and serve it.
struct Visit {
  /// The job's exit code. Unset if the agent could not join.
  std::optional<ExitCode> code;
  /// Whether something listened at the address, although the agent could not join.
  bool reached = false;
  /// The job's final message, or why the agent could not join.
  std::string reason;
};

/// Spawns, watches and kills one node's workers on a coordinator's orders, until it is dismissed or loses the
/// coordinator; no worker outlives the call. Call it with the stop signals blocked. A remote agent passes
/// them on to the coordinator, so it must be on the main thread.
Visit serve_job(const Door& door, const AgentOptions& options);

}  // namespace shardrun::launcher
