#pragma once

#include "launcher/commands/supervise.h"
#include "launcher/run/flags.h"

namespace shardrun::launcher {

/// Declared here until site.h has it.
Site find_site(const config::ClusterConfig& cluster, const config::LaunchConfig& launch);

/// What the flags, this process's environment and a hostfile ask for. Throws InputError.
ProgramJob make_program_job(const RunArguments& arguments);

}  // namespace shardrun::launcher
