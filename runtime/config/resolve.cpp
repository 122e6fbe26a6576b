#include "runtime/config/resolve.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/error.h"
#include "runtime/config/keys.h"
#include "runtime/config/parts.h"
#include "runtime/config/source.h"
#include "runtime/config/syntax.h"

namespace shardrun::config {
namespace {

constexpr int kMaxWorkers = 4096;

/// For an enumeration whose values are in the order of the key's choices.
template <typename Enum>
Enum choice(Settings& settings, const std::string& key) {
  const std::vector<std::string> choices = split(key_table().find(key)->type.choices);
  return static_cast<Enum>(std::ranges::find(choices, settings.text(key)) - choices.begin());
}

bool is_set_to(Settings& settings, const std::string& key, bool value) {
  return settings.has(key) && settings.boolean(key) == value;
}

int worker_count(Settings& settings) {
  const std::string text = settings.text("nproc_per_node");
  if (text == "gpu") settings.imply("device", "cuda", "nproc_per_node");
  if (text == "auto" || text == "gpu") return 0;
  const double count = parse_number(text).value_or(0);
  if (count < 1 || count > kMaxWorkers || count != std::floor(count)) {
    throw InputError("{}, but it must be auto, gpu, or an integer from 1 to {}",
                     settings.quote("nproc_per_node"), kMaxWorkers);
  }
  return static_cast<int>(count);
}

LaunchConfig launch_of(Settings& settings) {
  if (is_set_to(settings, "use_cpu", true)) settings.imply("device", "cpu", "use_cpu");
  const LaunchConfig launch{.nproc_per_node = worker_count(settings),
                            .device = choice<DeviceChoice>(settings, "device"),
                            .collectives = choice<Transport>(settings, "collectives"),
                            .max_restarts = static_cast<int>(settings.integer("max_restarts")),
                            .heartbeat_timeout_seconds = settings.number("heartbeat_timeout"),
                            .step_timeout_seconds = settings.number("step_timeout")};
  if (launch.device == DeviceChoice::kCpu && launch.collectives == Transport::kNccl) {
    throw InputError("{}, which needs GPUs, but the device is cpu; use shm or gloo",
                     settings.quote("collectives"));
  }
  return launch;
}

std::optional<Task> task_of(Settings& settings) {
  if (is_set_to(settings, "do_regression", true)) settings.imply("task", "regression", "do_regression");
  if (is_set_to(settings, "do_regression", false)) {
    settings.suggest("task", "classification", "do_regression");
  }
  return settings.has("task") ? std::optional(choice<Task>(settings, "task")) : std::nullopt;
}

ModelConfig model_of(Settings& settings) {
  if (!settings.has("model_name_or_path")) {
    throw InputError(
        "the job has no model_name_or_path; name a hub id, or a folder with config.json (without weights, to "
        "train from scratch)");
  }
  return {.name_or_path = settings.text("model_name_or_path"),
          .config_name = settings.text("config_name"),
          .tokenizer_name = settings.text("tokenizer_name"),
          .revision = settings.text("model_revision"),
          .cache_dir = settings.text("cache_dir"),
          .config_overrides = settings.text("config_overrides"),
          .ignore_mismatched_sizes = settings.boolean("ignore_mismatched_sizes"),
          .gradient_checkpointing = settings.boolean("gradient_checkpointing")};
}

void choose_files(Settings& settings, DataConfig& data) {
  // As in the Trainer, an evaluation strategy overrides do_eval.
  const bool asked = is_set_to(settings, "do_eval", true) || settings.text("eval_strategy") != "no";
  const bool declined = !asked && is_set_to(settings, "do_eval", false);
  if (!is_set_to(settings, "do_train", false)) data.train_file = settings.text("train_file");
  if (!declined) data.validation_file = settings.text("validation_file");
  if (data.train_file.empty() && data.validation_file.empty()) {
    throw InputError("the job has nothing to train or evaluate on; give train_file or validation_file{}",
                     settings.has("train_file") || settings.has("validation_file")
                         ? ", and do not set do_train and do_eval to false"
                         : "");
  }
  if (data.train_file.empty() && is_set_to(settings, "do_train", true)) {
    throw InputError("{}, but the job has no train_file", settings.quote("do_train"));
  }
  const bool holds_out =
      data.validation_file.empty() && !declined && (asked || settings.has("validation_split_percentage"));
  data.validation_split_percentage = holds_out ? settings.number("validation_split_percentage") : 0;
}

DataConfig data_of(Settings& settings) {
  settings.adopt("deepspeed.dataloader_drop_last", "dataloader_drop_last");
  DataConfig data;
  choose_files(settings, data);
  data.text_column_names = split(settings.text("text_column_names"), "\n");
  if (settings.has("text_column_delimiter")) {
    data.text_column_delimiter = settings.text("text_column_delimiter");
  }
  data.label_column_name = settings.text("label_column_name");
  data.max_seq_length = settings.optional_integer("max_seq_length");
  data.block_size = settings.optional_integer("block_size");
  data.max_train_samples = settings.optional_integer("max_train_samples");
  data.max_eval_samples = settings.optional_integer("max_eval_samples");
  data.line_by_line = settings.boolean("line_by_line");
  data.keep_linebreaks = settings.boolean("keep_linebreaks");
  data.mlm_probability = settings.number("mlm_probability");
  data.shuffle = settings.text("train_sampling_strategy") == "random";
  data.drop_last = settings.boolean("dataloader_drop_last");
  data.seed = settings.integer(settings.has("data_seed") ? "data_seed" : "seed");
  if (is_set_to(settings, "shuffle_train_dataset", true) && (data.max_train_samples || !data.shuffle)) {
    throw InputError(
        "{}, which is not supported beside max_train_samples or sequential order; shuffle the file itself",
        settings.quote("shuffle_train_dataset"));
  }
  return data;
}

/// A number of steps, or a fraction of all of them. 0 is an error only where the value is `used`.
double interval_of(Settings& settings, const std::string& key, bool used) {
  const double steps = settings.number(key);
  if ((steps == 0 && used) || (steps > 1 && steps != std::floor(steps))) {
    throw InputError("{}, but it must be a positive integer, or a fraction of all steps below 1",
                     settings.quote(key));
  }
  return steps > 0 ? steps : parse_number(key_table().find("logging_steps")->fallback).value();
}

SaveConfig save_of(Settings& settings) {
  const auto strategy = choice<Interval>(settings, "save_strategy");
  return {.strategy = strategy,
          .steps = interval_of(settings, "save_steps", strategy == Interval::kSteps),
          .seconds = strategy == Interval::kNever && !settings.has("save_seconds")
                         ? 0
                         : settings.number("save_seconds"),
          .total_limit = settings.integer("save_total_limit"),
          .resume_from = settings.text("resume_from_checkpoint")};
}

void resolve_reporting(Settings& settings, Job& job) {
  job.output_dir = settings.text("output_dir");
  job.overwrite_output_dir = settings.boolean("overwrite_output_dir");
  const std::string dtype = settings.text("export_dtype");
  job.export_dtype = dtype.ends_with("32")    ? Precision::kFp32
                     : dtype.starts_with('b') ? Precision::kBf16
                                              : Precision::kFp16;
  job.eval_strategy = choice<Interval>(settings, "eval_strategy");
  job.logging_steps = interval_of(settings, "logging_steps", false);
  const bool own_interval = settings.has("eval_steps") && settings.number("eval_steps") > 0;
  job.eval_steps = own_interval ? interval_of(settings, "eval_steps", true) : job.logging_steps;
}

/// Whether a checkpoint may yet turn out to decide the global batch.
bool may_resume(const Job& job) {
  if (!job.save.resume_from.empty()) return true;
  if (job.overwrite_output_dir) return false;
  std::error_code ignored;
  const std::filesystem::directory_iterator folder(job.output_dir, ignored);
  return std::any_of(begin(folder), end(folder), [](const auto& entry) {
    return entry.path().filename().string().starts_with("checkpoint-");
  });
}

}  // namespace

LaunchConfig resolve_launch(const JobSource& source) {
  Settings settings = unpack(source);
  translate_sharding(settings);
  return launch_of(settings);
}

Job resolve(const JobSource& source, const Facts& facts) {
  Settings settings = unpack(source);
  translate_sharding(settings);
  Job job;
  job.model = model_of(settings);
  job.task = task_of(settings);
  job.data = data_of(settings);
  job.seed = settings.integer("seed");
  job.launch = launch_of(settings);
  job.save = save_of(settings);
  resolve_reporting(settings, job);
  job.num_train_epochs = settings.number("num_train_epochs");
  job.max_steps = settings.integer("max_steps");
  job.batch = resolve_batch(settings, facts, !facts.total_steps && may_resume(job));
  job.engine = resolve_engine(settings, facts);
  job.schedule =
      resolve_schedule(settings, facts.total_steps.value_or(std::max<std::int64_t>(0, job.max_steps)));
  job.decay_all_parameters = settings.has("deepspeed.optimizer.type");
  job.notes = settings.notes();
  job.settings = settings.record();
  return job;
}

DeepSpeedConfig resolve_deepspeed(const std::string& configuration, const Facts& facts) {
  Settings settings = unpack(read_deepspeed(configuration));
  if (!settings.has("deepspeed")) {
    throw InputError("the DeepSpeed configuration is empty; give a path or JSON text");
  }
  settings.suggest("lr_scheduler_type", "constant", "deepspeed");
  const bool scheduled = settings.has("deepspeed.scheduler.type");
  const std::string type = scheduled ? settings.text("deepspeed.scheduler.type") : "";
  if ((type == "WarmupDecayLR" || type == "WarmupCosineLR") && !facts.total_steps &&
      !settings.has("deepspeed.scheduler.params.total_num_steps")) {
    throw InputError("{}, which needs a number for total_num_steps",
                     settings.quote("deepspeed.scheduler.type"));
  }
  return {.batch = resolve_batch(settings, facts, false),
          .engine = resolve_engine(settings, facts),
          .schedule = resolve_schedule(settings, facts.total_steps.value_or(0)),
          .has_optimizer = settings.has("deepspeed.optimizer.type"),
          .notes = settings.notes()};
}

}  // namespace shardrun::config
