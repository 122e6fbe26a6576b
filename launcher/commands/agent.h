#pragma once

#include <filesystem>
#include <string>

#include "launcher/core/actions.h"

namespace shardrun::launcher {

struct AgentArguments {
  /// Serve the one job whose invitation is on standard input.
  bool from_stdin = false;
  /// [HOST][:PORT] of the daemon; by default every interface, and kDaemonPort.
  std::string listen;
  std::filesystem::path secret_file;
};

/// `shardrun agent`. Throws InputError.
ExitCode run_agent(const AgentArguments& arguments);

}  // namespace shardrun::launcher
