#pragma once

#include <algorithm>

#include "runtime/config/cluster_config.h"
#include "runtime/config/keys.h"
#include "runtime/config/resolve.h"
#include "runtime/config/settings.h"

// The parts of a job. Each joins what the job and its DeepSpeed configuration say, and throws InputError.
namespace shardrun::config {

/// For an enumeration whose values are in the order of the key's choices.
template <typename Enum>
Enum choice(Settings& settings, const std::string& key) {
  const std::vector<std::string> choices = split(key_table().find(key)->type.choices);
  return static_cast<Enum>(std::ranges::find(choices, settings.text(key)) - choices.begin());
}

inline bool is_set_to(Settings& settings, const std::string& key, bool value) {
  return settings.has(key) && settings.boolean(key) == value;
}

/// Restates `fsdp`, `sharded_ddp` and Accelerate's settings as the job's own keys. It comes before the rest.
void translate_sharding(Settings& settings);

LaunchConfig launch_of(Settings& settings);
ClusterConfig cluster_of(Settings& settings);

ModelConfig model_of(Settings& settings);
std::optional<Task> task_of(Settings& settings);

DataConfig data_of(Settings& settings);

SaveConfig save_of(Settings& settings);
std::filesystem::path tensorboard_dir_of(Settings& settings);
std::int64_t steps_per_print_of(Settings& settings);
void resolve_reporting(Settings& settings, Job& job);
/// After those two.
BestConfig best_of(Settings& settings, const Job& job);

/// With `lenient`, a batch triad that does not multiply out is left for a later call to judge.
BatchConfig resolve_batch(Settings& settings, const Facts& facts, bool lenient);

OptimizerConfig resolve_optimizer(Settings& settings);

EngineConfig resolve_engine(Settings& settings, const Facts& facts);

/// After the optimizer. `total_steps` is 0 while it is unknown.
ScheduleConfig resolve_schedule(Settings& settings, std::int64_t total_steps);

}  // namespace shardrun::config
