#pragma once

#include <string>
#include <vector>

#include "launcher/core/actions.h"

namespace shardrun::launcher {

/// `shardrun train` and `shardrun verify`. `arguments` are those after the command.
ExitCode launch_job(protocol::Command command, const std::vector<std::string>& arguments);

/// Replaces this process with the worker's executable, for the commands that need LibTorch.
[[noreturn]] void hand_over_to_worker(const std::string& command, std::vector<std::string> arguments);

}  // namespace shardrun::launcher
