#pragma once

#include <string>
#include <vector>

#include "runtime/zero/state/parameter.h"

namespace shardrun::worker {

struct Workload;

/// The optimizer's groups, which differ in their weight decay.
inline constexpr int kDecayingGroup = 0;
inline constexpr int kExemptGroup = 1;

/// The model's parameters as the engine takes them.
std::vector<zero::Parameter> engine_parameters(const Workload& workload);

/// The moments that the job's optimizer keeps for one of those, unless it is frozen.
std::vector<std::string> moment_names(const Workload& workload, const zero::Parameter& parameter);

}  // namespace shardrun::worker
