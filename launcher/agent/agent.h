#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "launcher/core/actions.h"
#include "proto/agent_types.h"

namespace shardrun::launcher {

/// A way into a job.
struct Door {
  std::string host;
  int port = 0;
  std::string token;
};

struct AgentOptions {
  /// Less what the connection tells.
  protocol::Application application;
  std::optional<protocol::Program> program;
  std::filesystem::path worker_program;
  /// Advertised in place of the address that reaches the coordinator.
  std::string local_address;
  /// Whether other agents may need to reach it, and from other hosts.
  bool has_peers = true;
  bool open_to_network = true;
  /// Somebody reads its own output. Otherwise a program's goes to the coordinator's console.
  bool has_console = true;
  /// As in Site.
  bool shares_console = false;
};

/// What came of knocking at a door.
struct Visit {
  /// Unset if the agent did not get in.
  std::optional<ExitCode> code;
  /// It did not get in, though something listens there.
  bool reached = false;
  /// The job's last words, or why the agent did not get in.
  std::string reason;
};

/// Spawns, watches and kills one node's workers on a coordinator's orders, until it is dismissed or loses the
/// coordinator; no worker outlives the call. Call it with the stop signals blocked. A remote agent passes
/// them on to the coordinator, so it must be on the main thread.
Visit serve_job(const Door& door, const AgentOptions& options);

}  // namespace shardrun::launcher
