#pragma once

#include "runtime/config/resolve.h"
#include "runtime/config/settings.h"

// The parts of a job. Each joins what the job and its DeepSpeed configuration say, and throws InputError.
namespace shardrun::config {

/// Restates `fsdp`, `sharded_ddp` and an Accelerate file as the job's own keys. It comes before the rest.
void translate_sharding(Settings& settings);

/// With `lenient`, a batch triad that does not multiply out is left for a later call to judge.
BatchConfig resolve_batch(Settings& settings, const Facts& facts, bool lenient);

OptimizerConfig resolve_optimizer(Settings& settings);

EngineConfig resolve_engine(Settings& settings, const Facts& facts);

/// After the optimizer. `total_steps` is 0 while it is unknown.
ScheduleConfig resolve_schedule(Settings& settings, std::int64_t total_steps);

}  // namespace shardrun::config
