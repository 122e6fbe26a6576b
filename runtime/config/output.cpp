#include <algorithm>
#include <cmath>

#include "runtime/base/error.h"
#include "runtime/config/keys.h"
#include "runtime/config/parts.h"
#include "runtime/config/syntax.h"

namespace shardrun::config {
namespace {

/// A number of steps, or a fraction of all of them. 0 is an error only where the value is `used`.
double interval_of(Settings& settings, const std::string& key, bool used) {
  const double steps = settings.number(key);
  if ((steps == 0 && used) || (steps > 1 && steps != std::floor(steps))) {
    throw InputError("{}, but it must be a positive integer, or a fraction of all steps below 1",
                     settings.quote(key));
  }
  return steps > 0 ? steps : parse_number(key_table().find("logging_steps")->fallback).value();
}

/// The Trainer's conditions for load_best_model_at_end.
void check_saves_follow_evaluations(Settings& settings, const Job& job) {
  if (job.save.strategy == Interval::kBest) return;
  if (job.save.strategy != job.eval_strategy) {
    throw InputError("{}, but {} and {}; make the two the same, or set save_strategy to best",
                     settings.quote("load_best_model_at_end"), settings.quote("eval_strategy"),
                     settings.quote("save_strategy"));
  }
  if (job.save.strategy != Interval::kSteps) return;
  const double ratio = job.save.steps / job.eval_steps;
  const bool same_unit = (job.save.steps < 1) == (job.eval_steps < 1);
  if (same_unit && std::abs(ratio - std::round(ratio)) < 1e-12 * ratio) return;
  throw InputError("{}, so save_steps ({}) must be a multiple of eval_steps ({}){}",
                   settings.quote("load_best_model_at_end"), job.save.steps, job.eval_steps,
                   same_unit ? "" : "; give both as steps, or both as fractions");
}

}  // namespace

void add_output_keys(KeyTable& t) {
  t.honoured("output_dir", kPath, "trainer_output",
             "The folder for the model, checkpoints, metrics and logs");
  t.honoured(
      "overwrite_output_dir", kBoolean, "false",
      "Replace the folder's checkpoints, model and results, unless the same command left them unfinished");
  t.honoured("export_dtype", one_of("fp32 bf16 fp16 float32 bfloat16 float16"), "fp32",
             "The type of the exported weights");
  t.honoured("save_strategy", one_of("no steps epoch best"), "steps",
             "When to save a checkpoint; best is after each evaluation that is the best so far");
  t.honoured("save_steps", kSteps, "500", "Steps between checkpoints; below 1, a fraction of all steps");
  t.honoured("save_seconds", kNonNegative, "540",
             "Also save when this long has passed; 0, the default under save_strategy no, turns that off");
  t.honoured("save_total_limit", {Shape::kInteger, -kMaxCount, kMaxCount}, "0",
             "Keep this many checkpoints; 0 or less keeps all");
  t.honoured("save_only_model", kBoolean, "false",
             "Keep the optimizer's state in the newest checkpoint only");
  t.honoured(
      "resume_from_checkpoint", kPath, "",
      "A checkpoint to start from. True requires one in the output folder, and false that there is none");
  t.honoured("eval_strategy", one_of("no steps epoch"), "no", "When to evaluate, besides at the end");
  t.honoured("eval_steps", kSteps, "",
             "Steps between evaluations, logging_steps by default; below 1, a fraction of all steps");
  t.honoured("eval_delay", kNonNegative, "0",
             "Steps before the first evaluation, or epochs under eval_strategy epoch");
  t.honoured("eval_on_start", kBoolean, "false", "Also evaluate before the first step");
  t.honoured("load_best_model_at_end", kBoolean, "false",
             "Export, evaluate and predict with the weights that had the best evaluation");
  t.honoured("metric_for_best_model", kText, "",
             "The figure that says which evaluation is best, such as f1; loss under load_best_model_at_end");
  t.honoured("greater_is_better", kBoolean, "", "By default true, except for loss, mse and perplexity");
  t.honoured("logging_steps", kSteps, "500",
             "Steps between lines on a console that is not a terminal; below 1, a fraction of all steps");
  t.honoured("profile", kBoolean, "false", "Write a Chrome trace, and show where a step's time goes");
  t.alias("evaluation_strategy", "eval_strategy");
  constexpr std::string_view kReporting = "They change what is reported, not what is trained";
  t.harmless(
      "logging_first_step log_on_each_node logging_nan_inf_filter disable_tqdm skip_memory_metrics "
      "include_tokens_per_second prediction_loss_only eval_do_concat_batches "
      "eval_use_gather_object batch_eval_metrics include_inputs_for_metrics use_legacy_prediction_loop",
      kBoolean, kReporting);
  t.harmless("eval_accumulation_steps", kNumber, kReporting);
  t.harmless(
      "logging_strategy logging_dir log_level log_level_replica run_name project metric_name "
      "ray_scope",
      kText, kReporting);
  t.harmless(
      "report_to debug include_num_input_tokens_seen include_for_metrics trackio_space_id trackio_bucket_id "
      "trackio_static_space_id",
      kAnything, kReporting);
  t.harmless(
      "save_on_each_node save_safetensors enable_jit_checkpoint "
      "restore_callback_states_from_checkpoint",
      kBoolean,
      "Checkpoints have one format, in a folder that all nodes share, and a signal always saves one");
  t.harmless(
      "hub_model_id hub_strategy hub_private_repo hub_always_push hub_revision push_to_hub_model_id "
      "push_to_hub_organization",
      kAnything, "They matter only with push_to_hub");
  t.unsupported("push_to_hub", "false", "Upload the output folder afterwards");
}

SaveConfig save_of(Settings& settings) {
  const auto strategy = choice<Interval>(settings, "save_strategy");
  const std::string resume = settings.text("resume_from_checkpoint");
  const bool is_switch = resume == "true" || resume == "false";
  return {.strategy = strategy,
          .steps = interval_of(settings, "save_steps", strategy == Interval::kSteps),
          .seconds = strategy == Interval::kNever && !settings.has("save_seconds")
                         ? 0
                         : settings.number("save_seconds"),
          .total_limit = std::max<std::int64_t>(settings.integer("save_total_limit"), 0),
          .resume_from = is_switch ? "" : resume,
          .resume = is_switch ? std::optional(resume == "true") : std::nullopt,
          .only_model = settings.boolean("save_only_model")};
}

std::filesystem::path tensorboard_dir_of(Settings& settings) {
  settings.account_for("deepspeed.tensorboard");
  if (!is_set_to(settings, "deepspeed.tensorboard.enabled", true)) return {};
  const std::filesystem::path parent = settings.text("deepspeed.tensorboard.output_path");
  return std::filesystem::absolute((parent.empty() ? "runs" : parent) /
                                   settings.text("deepspeed.tensorboard.job_name"));
}

std::int64_t steps_per_print_of(Settings& settings) {
  // The Trainer writes Infinity for "never".
  const double steps = parse_number(settings.text("deepspeed.steps_per_print")).value_or(0);
  return steps >= 1 && steps <= kMaxCount ? static_cast<std::int64_t>(steps) : 0;
}

void resolve_reporting(Settings& settings, Job& job) {
  job.output_dir = settings.text("output_dir");
  job.overwrite_output_dir = settings.boolean("overwrite_output_dir");
  const std::string dtype = settings.text("export_dtype");
  job.export_dtype = dtype.ends_with("32")    ? Precision::kFp32
                     : dtype.starts_with('b') ? Precision::kBf16
                                              : Precision::kFp16;
  job.eval_strategy = choice<Interval>(settings, "eval_strategy");
  job.eval_delay = settings.number("eval_delay");
  job.eval_on_start = settings.boolean("eval_on_start");
  job.logging_steps = interval_of(settings, "logging_steps", false);
  job.profile = settings.boolean("profile");
  const bool own_interval = settings.has("eval_steps") && settings.number("eval_steps") > 0;
  job.eval_steps = own_interval ? interval_of(settings, "eval_steps", true) : job.logging_steps;
  job.tensorboard_dir = tensorboard_dir_of(settings);
  const std::int64_t steps_per_print = steps_per_print_of(settings);
  if (steps_per_print > 0 && !settings.has("logging_steps")) job.logging_steps = steps_per_print;
}

BestConfig best_of(Settings& settings, const Job& job) {
  const bool load_at_end = settings.boolean("load_best_model_at_end");
  if (load_at_end) check_saves_follow_evaluations(settings, job);
  const bool named = settings.has("metric_for_best_model");
  if (!named && !load_at_end) {
    if (job.save.strategy != Interval::kBest) return {};
    throw InputError("{}, which needs metric_for_best_model, such as loss or accuracy",
                     settings.quote("save_strategy"));
  }
  if (job.eval_strategy == Interval::kNever || job.save.strategy == Interval::kNever) {
    settings.note(fmt::format("no best checkpoint is chosen, because {} is no",
                              job.eval_strategy == Interval::kNever ? "eval_strategy" : "save_strategy"));
    return {};
  }
  std::string name = named ? settings.text("metric_for_best_model") : "loss";
  if (name.starts_with("eval_")) name.erase(0, name.find('_') + 1);
  const bool is_error = name.ends_with("loss") || name == "mse" || name == "perplexity";
  const bool greater_is_better =
      settings.has("greater_is_better") ? settings.boolean("greater_is_better") : !is_error;
  return {.metric = name == "perplexity" ? name : "eval_" + name,
          .greater_is_better = greater_is_better,
          .load_at_end = load_at_end};
}

}  // namespace shardrun::config
