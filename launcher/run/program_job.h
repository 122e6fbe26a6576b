#pragma once

#include "launcher/commands/supervise.h"
#include "launcher/run/flags.h"

namespace shardrun::launcher {

/// What the flags, this process's environment and a hostfile ask for. Throws InputError.
ProgramJob make_program_job(const RunArguments& arguments);

}  // namespace shardrun::launcher
