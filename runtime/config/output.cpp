#include <algorithm>
#include <cmath>

#include <fmt/ranges.h>

#include "runtime/base/error.h"
#include "runtime/base/text.h"
#include "runtime/config/parts.h"
#include "runtime/config/syntax.h"

namespace shardrun::config {
namespace {

/// A number of steps, or a fraction of all of them. 0 is an error only where the value is `used`.
double interval_of(Settings& settings, const std::string& key, bool used) {
  const double steps = settings.number(key);
  if ((steps == 0 && used) || (steps > 1 && steps != std::floor(steps))) {
    settings.refuse("{}, but it must be a positive integer, or a fraction of all steps below 1", key);
  }
  return steps > 0 ? steps : parse_number(key_table().find("logging_steps")->fallback).value();
}

/// The Trainer's conditions for load_best_model_at_end.
void check_saves_follow_evaluations(Settings& settings, const Job& job) {
  if (job.save.strategy == Interval::kBest) return;
  if (job.save.strategy != job.eval_strategy) {
    settings.refuse("{}, but {} and {}; make the two the same, or set save_strategy to best",
                    "load_best_model_at_end", "eval_strategy", "save_strategy");
  }
  if (job.save.strategy != Interval::kSteps) return;
  const double ratio = job.save.steps / job.eval_steps;
  const bool same_unit = (job.save.steps < 1) == (job.eval_steps < 1);
  if (same_unit && std::abs(ratio - std::round(ratio)) < 1e-12 * ratio) return;
  throw InputError("{}, so save_steps ({}) must be a multiple of eval_steps ({}){}",
                   settings.quote("load_best_model_at_end"), job.save.steps, job.eval_steps,
                   same_unit ? "" : "; give both as steps, or both as fractions");
}

/// The result that ranks evaluations, and whether a greater one is better.
std::pair<std::string, bool> criterion_of(Settings& settings) {
  std::string name = settings.has("metric_for_best_model") ? settings.text("metric_for_best_model") : "loss";
  if (name.starts_with("eval_")) name.erase(0, name.find('_') + 1);
  const bool is_error = name.ends_with("loss") || name == "mse" || name == "perplexity";
  return {name == "perplexity" ? name : "eval_" + name,
          settings.has("greater_is_better") ? settings.boolean("greater_is_better") : !is_error};
}

/// The Trainer takes `all` for every tracker that is installed, and once wrote that as its default. Here a
/// tracker gets nothing unless it is named.
std::vector<std::string> trackers_of(Settings& settings) {
  std::vector<std::string> trackers;
  std::vector<std::string> others;
  for (const std::string& name : split(lower_case(settings.text("report_to")), "\n []\"'")) {
    if (name == "wandb" || name == "mlflow") {
      if (std::ranges::count(trackers, name) == 0) trackers.push_back(name);
    } else if (name != "none" && name != "tensorboard") {
      others.push_back(name);
    }
  }
  if (!others.empty()) {
    settings.note("report_to has {}, which sends nothing; name wandb or mlflow to report there",
                  fmt::join(others, ", "));
  }
  return trackers;
}

}  // namespace

SaveConfig save_of(Settings& settings) {
  auto save = read_fields<SaveConfig>(settings);
  save.steps = interval_of(settings, "save_steps", save.strategy == Interval::kSteps);
  const bool by_clock = save.strategy != Interval::kNever || settings.has("save_seconds");
  save.seconds = by_clock ? settings.number("save_seconds") : 0;
  save.total_limit = std::max<std::int64_t>(save.total_limit, 0);
  const std::string resume = settings.text("resume_from_checkpoint");
  if (resume == "true" || resume == "false") {
    save.resume = resume == "true";
  } else {
    save.resume_from = resume;
  }
  return save;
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
  // The choices are the three types by their short names, and then by their long ones.
  job.export_dtype = static_cast<Precision>(settings.choice("export_dtype") % 3);
  job.logging_steps = interval_of(settings, "logging_steps", false);
  const bool own_interval = settings.has("eval_steps") && settings.number("eval_steps") > 0;
  job.eval_steps = own_interval ? interval_of(settings, "eval_steps", true) : job.logging_steps;
  job.tensorboard_dir = tensorboard_dir_of(settings);
  job.trackers = trackers_of(settings);
  if (!job.trackers.empty()) job.run_name = settings.text("run_name");
  const std::int64_t steps_per_print = steps_per_print_of(settings);
  if (steps_per_print > 0 && !settings.has("logging_steps")) job.logging_steps = steps_per_print;
}

BestConfig best_of(Settings& settings, const Job& job) {
  const bool load_at_end = settings.boolean("load_best_model_at_end");
  if (load_at_end) check_saves_follow_evaluations(settings, job);
  const bool named = settings.has("metric_for_best_model");
  if (!named && !load_at_end) {
    if (job.save.strategy != Interval::kBest) return {};
    settings.refuse("{}, which needs metric_for_best_model, such as loss or accuracy", "save_strategy");
  }
  if (job.eval_strategy == Interval::kNever || job.save.strategy == Interval::kNever) {
    settings.note("no best checkpoint is chosen, because {} is no",
                  job.eval_strategy == Interval::kNever ? "eval_strategy" : "save_strategy");
    return {};
  }
  const auto [metric, greater_is_better] = criterion_of(settings);
  return {.metric = metric, .greater_is_better = greater_is_better, .load_at_end = load_at_end};
}

EarlyStoppingConfig early_stopping_of(Settings& settings, const Job& job) {
  if (!settings.has("early_stopping_patience") || settings.integer("early_stopping_patience") == 0) return {};
  if (job.eval_strategy == Interval::kNever) {
    settings.refuse("{}, which counts evaluations, but {}; set it to steps or epoch",
                    "early_stopping_patience", "eval_strategy");
  }
  const auto [metric, greater_is_better] = criterion_of(settings);
  return {.metric = metric,
          .greater_is_better = greater_is_better,
          .patience = settings.integer("early_stopping_patience"),
          .threshold = settings.number("early_stopping_threshold")};
}

}  // namespace shardrun::config
