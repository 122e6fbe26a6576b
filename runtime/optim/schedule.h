#pragma once

#include <cstdint>

#include "runtime/config/engine_config.h"
#include "runtime/config/schedule_config.h"

namespace shardrun::optim {

/// The optimizer's settings for the step that follows `applied_steps` applied ones; skipped steps do
/// not count. A schedule changes the learning rate, and OneCycle the betas too.
config::OptimizerConfig scheduled(const config::OptimizerConfig& base, const config::ScheduleConfig& schedule,
                                  std::int64_t applied_steps);

}  // namespace shardrun::optim
