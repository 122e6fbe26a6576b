#pragma once

#include "launcher/sites/this_host.h"

namespace shardrun::launcher {

/// What a host that is started over ssh gets of `own`: the variables of the libraries, and over them those
/// of .deepspeed_env in the home folder and then in the working folder. Throws InputError.
Environment forwarded_environment(const Environment& own);

}  // namespace shardrun::launcher
