#pragma once

#include "launcher/sites/site.h"
#include "launcher/system/this_host.h"
#include "runtime/config/launch_config.h"

namespace shardrun::launcher {

/// A job on the hosts of a hostfile, or on slots of this host if there is only a filter. Throws InputError.
Site site_of_hostfile(const config::ClusterConfig& cluster, const config::LaunchConfig& launch,
                      const Environment& environment);

}  // namespace shardrun::launcher
