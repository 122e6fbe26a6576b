#pragma once

#include <optional>

#include "launcher/agent/agent.h"
#include "launcher/coordinator/launch.h"

namespace shardrun::launcher {

/// Coordinates a job to its end: feeds the Coordinator from gRPC, signals and the clock, and carries out its
/// actions. `own_agent`, if any, works in this process. Throws InputError if the output folder or the port
/// cannot be had.
Ending run_job(const Launch& launch, const std::optional<AgentOptions>& own_agent);

}  // namespace shardrun::launcher
