#pragma once

#include "launcher/coordinator/launch.h"
#include "launcher/run/flags.h"

namespace shardrun::launcher {

/// What the flags, this process's environment and a hostfile ask for. The output folder is empty if the
/// job needs none that lasts. Throws InputError.
Launch make_program_job(RunArguments arguments);

}  // namespace shardrun::launcher
