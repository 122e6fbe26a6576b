#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "runtime/config/engine_config.h"
#include "runtime/config/schedule_config.h"

namespace shardrun::config {

enum class Task { kClassification, kRegression, kCausalLm, kMaskedLm };
enum class DeviceChoice { kAuto, kCpu, kCuda };
enum class Transport { kAuto, kNccl, kGloo, kShm };
enum class Interval { kNever, kSteps, kEpoch };

struct ModelConfig {
  /// An absolute path, or a hub id.
  std::string name_or_path;
  /// Empty: the model's own.
  std::string config_name;
  std::string tokenizer_name;
  std::string revision = "main";
  std::string cache_dir;
  /// As in run_clm.py: "n_layer=2,resid_pdrop=0".
  std::string config_overrides;
  bool ignore_mismatched_sizes = false;
  bool gradient_checkpointing = false;
};

struct DataConfig {
  /// Either may be empty, not both.
  std::filesystem::path train_file;
  std::filesystem::path validation_file;
  /// Empty: inferred as the example scripts do.
  std::vector<std::string> text_column_names;
  /// Set: the text columns are joined with it into one text. Unset: two columns are a pair.
  std::optional<std::string> text_column_delimiter;
  std::string label_column_name;
  std::optional<std::int64_t> max_seq_length;
  std::optional<std::int64_t> block_size;
  std::optional<std::int64_t> max_train_samples;
  std::optional<std::int64_t> max_eval_samples;
  bool line_by_line = false;
  bool keep_linebreaks = true;
  double mlm_probability = 0.15;
  /// Language models without a validation file hold out this much of the training file. It is 0 in a job
  /// that does not ask for evaluation.
  double validation_split_percentage = 5;
  bool shuffle = true;
  bool drop_last = false;
  std::uint64_t seed = 42;
};

struct BatchConfig {
  /// Samples in one forward pass of one rank.
  std::int64_t micro = 8;
  /// Samples in one optimizer step, over all ranks.
  std::int64_t global = 8;
  std::int64_t eval = 8;
};

struct LaunchConfig {
  /// 0: one worker per visible GPU, or one on a host without any.
  int nproc_per_node = 0;
  DeviceChoice device = DeviceChoice::kAuto;
  Transport collectives = Transport::kAuto;
  int max_restarts = 3;
  double heartbeat_timeout_seconds = 10;
  double step_timeout_seconds = 300;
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
  /// The Trainer's own optimizer exempts biases and norms from weight decay; DeepSpeed's does not.
  bool decay_all_parameters = false;
  double num_train_epochs = 3;
  /// Positive: overrides the epochs.
  std::int64_t max_steps = -1;
  std::uint64_t seed = 42;
  Interval eval_strategy = Interval::kNever;
  /// Below 1: a fraction of all steps.
  double eval_steps = 500;
  double logging_steps = 500;
  std::filesystem::path output_dir;
  bool overwrite_output_dir = false;
  Precision export_dtype = Precision::kFp32;
  /// Lines for the console about settings that were ignored.
  std::vector<std::string> notes;
  std::vector<Setting> settings;
};

}  // namespace shardrun::config
