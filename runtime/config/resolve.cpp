#include "runtime/config/resolve.h"

#include <algorithm>

#include "runtime/base/checkpoint_folders.h"
#include "runtime/base/error.h"
#include "runtime/config/parts.h"
#include "runtime/config/source.h"

namespace shardrun::config {
namespace {

/// Whether a checkpoint may yet turn out to decide the global batch.
bool may_resume(const Job& job) {
  return !job.save.resume_from.empty() || !checkpoints_in(job.output_dir).empty();
}

Settings translated(const JobSource& source) {
  Settings settings = unpack(source);
  translate_sharding(settings);
  return settings;
}

}  // namespace

LaunchConfig resolve_launch(const JobSource& source) {
  Settings settings = translated(source);
  return launch_of(settings);
}

ClusterConfig resolve_cluster(const JobSource& source) {
  Settings settings = translated(source);
  return cluster_of(settings);
}

Job resolve(const JobSource& source, const Facts& facts) {
  Settings settings = translated(source);
  if (!settings.has("model_name_or_path")) {
    throw InputError(
        "the job has no model_name_or_path; name a hub id, or a folder with config.json (without weights, to "
        "train from scratch)");
  }
  translate_deepspeed(settings);
  translate_glue(settings);
  infer_task(settings);
  auto job = read_fields<Job>(settings);
  job.model = read_fields<ModelConfig>(settings);
  job.model.lora = lora_of(settings);
  job.data = data_of(settings);
  job.launch = launch_of(settings);
  job.save = save_of(settings);
  resolve_reporting(settings, job);
  job.best = best_of(settings, job);
  job.early_stopping = early_stopping_of(settings, job);
  job.batch = resolve_batch(settings, facts, !facts.total_steps && may_resume(job));
  job.engine = resolve_engine(settings, facts);
  job.engine.zero.bf16_sums = resolve_bf16_sums(settings, job);
  job.schedule =
      resolve_schedule(settings, facts.total_steps.value_or(std::max<std::int64_t>(0, job.max_steps)));
  job.decay_all_parameters = settings.has("deepspeed.optimizer.type");
  job.settings = settings.record();
  // The launcher resolves these for itself.
  cluster_of(settings);
  settings.note_unread();
  job.notes = settings.notes();
  return job;
}

DeepSpeedConfig resolve_deepspeed(const std::string& configuration, const Facts& facts) {
  Settings settings = read_deepspeed(configuration);
  if (!settings.has("deepspeed")) {
    throw InputError("the DeepSpeed configuration is empty; give a path or JSON text");
  }
  translate_deepspeed(settings);
  const bool scheduled = settings.has("deepspeed.scheduler.type");
  if (!scheduled) settings.suggest("lr_scheduler_type", "constant", "deepspeed");
  const std::string type = scheduled ? settings.text("deepspeed.scheduler.type") : "";
  if ((type == "WarmupDecayLR" || type == "WarmupCosineLR") && !facts.total_steps &&
      !settings.has("deepspeed.scheduler.params.total_num_steps")) {
    settings.refuse("{}, which needs a number for total_num_steps", "deepspeed.scheduler.type");
  }
  DeepSpeedConfig config{.batch = resolve_batch(settings, facts, false),
                         .engine = resolve_engine(settings, facts),
                         .schedule = resolve_schedule(settings, facts.total_steps.value_or(0)),
                         .has_optimizer = settings.has("deepspeed.optimizer.type"),
                         .has_scheduler = scheduled,
                         .drop_last = settings.boolean("dataloader_drop_last"),
                         .tensorboard_dir = tensorboard_dir_of(settings),
                         .steps_per_print = steps_per_print_of(settings)};
  settings.note_unread();
  config.notes = settings.notes();
  return config;
}

}  // namespace shardrun::config
