#pragma once

#include "runtime/config/cluster_config.h"
#include "runtime/config/keys.h"
#include "runtime/config/resolve.h"
#include "runtime/config/settings.h"

// The rules that join several keys. A key that stands alone needs none, since `read_fields` copies it to its
// field. Each function throws InputError.
namespace shardrun::config {

inline bool is_set_to(Settings& settings, const std::string& key, bool value) {
  return settings.has(key) && settings.boolean(key) == value;
}

/// Whether DeepSpeed's optimizer or scheduler block names a type, as it must if it has params.
inline bool has_deepspeed_block(const Settings& settings, const std::string& name, std::string_view example) {
  const std::string block = "deepspeed." + name;
  if (settings.has(block + ".params") && !settings.has(block + ".type")) {
    throw InputError("{} has no type; add one, such as \"{}\"", settings.find(block)->source, example);
  }
  return settings.has(block + ".type");
}

// These restate some keys as others, so they come first, and in this order.
/// Restates `fsdp`, `sharded_ddp` and Accelerate's settings as the job's own keys.
void translate_sharding(Settings& settings);
/// The same for `dtype`, and for each key of a DeepSpeed file that stands for a job key.
void translate_deepspeed(Settings& settings);
/// The same for task_name.
void translate_glue(Settings& settings);
/// Sets `task` from a key that only one task has.
void infer_task(Settings& settings);
/// The part of that for the keys of sequence to sequence and token classification.
void translate_task_keys(Settings& settings);
/// Whether `task_name` is one of run_ner.py's, and not one of GLUE's.
bool names_tags(const Settings& settings);

LaunchConfig launch_of(Settings& settings);
ClusterConfig cluster_of(Settings& settings);
/// The keys of chats and packing are for causal_lm alone.
void infer_task_from_chat_keys(Settings& settings);
void read_chat_keys(Settings& settings, DataConfig& data);
DataConfig data_of(Settings& settings);
/// Unset without use_peft.
std::optional<LoraConfig> lora_of(Settings& settings);

struct Stages {
  bool trains = true;
  /// Unset if the job neither asks for evaluation nor declines it.
  std::optional<bool> evaluates;
};
/// Fills from the job's data set each part that has no file of its own.
void choose_splits(Settings& settings, const Stages& stages, DataConfig& data);

SaveConfig save_of(Settings& settings);
std::filesystem::path tensorboard_dir_of(Settings& settings);
std::int64_t steps_per_print_of(Settings& settings);
void resolve_reporting(Settings& settings, Job& job);
/// After those two.
BestConfig best_of(Settings& settings, const Job& job);
EarlyStoppingConfig early_stopping_of(Settings& settings, const Job& job);

/// With `lenient`, a batch triad that does not multiply out is left for a later call to judge.
BatchConfig resolve_batch(Settings& settings, const Facts& facts, bool lenient);

OptimizerConfig resolve_optimizer(Settings& settings);
/// After the batch and the engine. A step of one micro-batch has nothing to sum, so bf16 loses nothing there.
bool resolve_bf16_sums(Settings& settings, const Job& job);

EngineConfig resolve_engine(Settings& settings, const Facts& facts);

/// After the optimizer. `total_steps` is 0 while it is unknown.
ScheduleConfig resolve_schedule(Settings& settings, std::int64_t total_steps);

}  // namespace shardrun::config
