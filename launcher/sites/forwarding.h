#pragma once

#include <string>
#include <vector>

#include "launcher/system/this_host.h"

namespace shardrun::launcher {

/// Selects the libraries' variables from `own`, to pass on to the hosts that the coordinator starts.
Environment forwarded_environment(const Environment& own);

/// The NAME=VALUE lines of .deepspeed_env in the home folder, then in the working folder. Throws InputError.
std::vector<std::string> read_exports(const Environment& own);

void remove_exports(std::vector<std::string>& exports, const std::string& name);

/// Sets the NAME=VALUE lines in this process, in order, and expands this host's variables in their values.
/// Throws InputError.
void apply_exports(const std::vector<std::string>& exports);

}  // namespace shardrun::launcher
