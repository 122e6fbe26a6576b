#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "runtime/config/job.h"

namespace shardrun::config {

/// What the user gave, unresolved, with the content of every settings file read and every path made
/// absolute. The coordinator sends it to the workers, so they never read those files themselves.
struct JobSource {
  std::string json;
};

/// From the arguments after the command: `[JOB.json] [--key value | --key=value | --switch]...`.
/// Throws InputError.
JobSource read_job(const std::vector<std::string>& arguments);

/// What settings can depend on but the user does not write. The coordinator knows only the world
/// size; a worker resolves again as it learns the rest.
struct Facts {
  int world_size = 1;
  std::optional<std::int64_t> hidden_size;
  std::optional<std::int64_t> total_steps;
  /// The global batch of the checkpoint being continued, which wins over a derived one.
  std::optional<std::int64_t> resumed_global_batch;
};

/// The settings that decide the world size. Throws InputError.
LaunchConfig resolve_launch(const JobSource& source);

/// Throws InputError.
Job resolve(const JobSource& source, const Facts& facts);

/// What a DeepSpeed configuration says when there is no job around it.
struct DeepSpeedConfig {
  BatchConfig batch;
  EngineConfig engine;
  /// Constant without a scheduler block.
  ScheduleConfig schedule;
  bool has_optimizer = false;
  bool has_scheduler = false;
  bool drop_last = false;
  /// Empty unless the tensorboard block is enabled.
  std::filesystem::path tensorboard_dir;
  /// 0 asks for no lines.
  std::int64_t steps_per_print = 0;
  std::vector<std::string> notes;
};

/// From a path or from JSON text; "auto" takes a job's default. Throws InputError.
DeepSpeedConfig resolve_deepspeed(const std::string& configuration, const Facts& facts);

}  // namespace shardrun::config
