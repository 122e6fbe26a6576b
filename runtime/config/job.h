#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "runtime/config/data_config.h"
#include "runtime/config/engine_config.h"
#include "runtime/config/launch_config.h"
#include "runtime/config/model_config.h"
#include "runtime/config/schedule_config.h"
#include "runtime/config/task.h"

namespace shardrun::config {

/// kBest, for saves alone: after each evaluation that is the best so far.
enum class Interval { kNever, kSteps, kEpoch, kBest };

struct BatchConfig {
  /// Samples in one forward pass of one rank.
  std::int64_t micro = 8;
  /// Samples in one optimizer step, over all ranks.
  std::int64_t global = 8;
  std::int64_t eval = 8;
};

struct SaveConfig {
  Interval strategy = Interval::kSteps;
  /// Below 1: a fraction of all steps.
  double steps = 500;
  /// Also save when this long has passed since the last save; 0 turns that off.
  double seconds = 540;
  /// 0 keeps all.
  std::int64_t total_limit = 0;
  /// A checkpoint to start from, in place of the output folder's newest.
  std::filesystem::path resume_from;
  /// Set if resume_from_checkpoint is true or false.
  std::optional<bool> resume;
  /// Only the newest checkpoint keeps the optimizer's state.
  bool only_model = false;
};

struct BestConfig {
  /// The result that ranks evaluations, such as "eval_loss". Empty: they are not ranked.
  std::string metric;
  bool greater_is_better = false;
  bool load_at_end = false;
};

/// As the Trainer's EarlyStoppingCallback.
struct EarlyStoppingConfig {
  /// As in BestConfig, which is empty in a job that keeps no checkpoints.
  std::string metric;
  bool greater_is_better = false;
  /// Training ends after this many evaluations in a row that gain no more than the threshold. 0: never.
  std::int64_t patience = 0;
  double threshold = 0;
};

enum class Origin { kDefault, kFlag, kJobFile, kDeepSpeedFile, kAccelerateFile, kAuto, kDerived };

/// One resolved setting, as text for people.
struct Setting {
  std::string key;
  std::string value;
  Origin origin = Origin::kDefault;
  /// Such as "--learning_rate", "optimizer.params.lr in ds.json" or "default".
  std::string source;
};

/// A checked job with every setting resolved for one world size.
struct Job {
  /// Unset: inferred from the model and the data.
  std::optional<Task> task;
  ModelConfig model;
  DataConfig data;
  BatchConfig batch;
  EngineConfig engine;
  ScheduleConfig schedule;
  LaunchConfig launch;
  SaveConfig save;
  BestConfig best;
  EarlyStoppingConfig early_stopping;
  /// The Trainer's own optimizer exempts biases and norms from weight decay; DeepSpeed's does not.
  bool decay_all_parameters = false;
  /// These two matter only on a GPU.
  bool tf32 = false;
  bool full_determinism = false;
  double num_train_epochs = 3;
  /// Positive: overrides the epochs.
  std::int64_t max_steps = -1;
  std::uint64_t seed = 42;
  Interval eval_strategy = Interval::kNever;
  /// Below 1: a fraction of all steps.
  double eval_steps = 500;
  /// Steps before the first evaluation, or epochs if the strategy counts those.
  double eval_delay = 0;
  bool eval_on_start = false;
  double logging_steps = 500;
  /// The folder that DeepSpeed's tensorboard block names, if it is enabled.
  std::filesystem::path tensorboard_dir;
  /// "wandb" and "mlflow", of those that report_to names.
  std::vector<std::string> trackers;
  std::string run_name;
  bool profile = false;
  std::filesystem::path output_dir;
  bool overwrite_output_dir = false;
  Precision export_dtype = Precision::kFp32;
  /// Lines for the console about settings that were ignored.
  std::vector<std::string> notes;
  std::vector<Setting> settings;
};

}  // namespace shardrun::config
