#pragma once

#include <string>
#include <vector>

#include "launcher/coordinator/launch.h"

namespace shardrun::launcher {

/// `shardrun train` and `shardrun verify`. `arguments` are those after the command.
ExitCode launch_job(protocol::Command command, const std::vector<std::string>& arguments);

/// `shardrun run`, in a temporary output folder if `launch` has none. It has succeeded once every rank has
/// exited with 0. The launcher's own lines go to standard error. Throws InputError.
ExitCode supervise(Launch launch);

/// Replaces this process with the worker's executable, for the commands that need LibTorch.
[[noreturn]] void hand_over_to_worker(const std::string& command, std::vector<std::string> arguments);

}  // namespace shardrun::launcher
