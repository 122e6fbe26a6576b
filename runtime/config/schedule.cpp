#include <cmath>

#include "runtime/base/error.h"
#include "runtime/config/parts.h"

namespace shardrun::config {
namespace {

const std::string kKwargs = "lr_scheduler_kwargs.";
const std::string kSchedulerParams = "deepspeed.scheduler.params.";

/// The key that states the job's warm-up.
std::string warmup_key(const Settings& settings) {
  const bool has_steps = settings.has("warmup_steps") && !settings.is("warmup_steps", "0");
  return settings.has("warmup_ratio") && !has_steps ? "warmup_ratio" : "warmup_steps";
}

bool warmup_is_fraction(Settings& settings) {
  const std::string key = warmup_key(settings);
  return settings.number(key) > 0 && (key == "warmup_ratio" || settings.number(key) < 1);
}

std::int64_t job_warmup_steps(Settings& settings, std::int64_t total_steps) {
  const double value = settings.number(warmup_key(settings));
  return static_cast<std::int64_t>(
      warmup_is_fraction(settings) ? std::ceil(value * static_cast<double>(total_steps)) : value);
}

double share_of_learning_rate(Settings& settings, const std::string& key) {
  if (settings.number(key) >= settings.number("learning_rate")) {
    settings.refuse("{}, but {}; the schedule must end below where it starts", key, "learning_rate");
  }
  return settings.number(key) / settings.number("learning_rate");
}

double cosine_floor(Settings& settings) {
  if (settings.has(kKwargs + "min_lr") == settings.has(kKwargs + "min_lr_rate")) {
    settings.refuse("{}, which needs either min_lr or min_lr_rate in lr_scheduler_kwargs",
                    "lr_scheduler_type");
  }
  return settings.has(kKwargs + "min_lr") ? share_of_learning_rate(settings, kKwargs + "min_lr")
                                          : settings.number(kKwargs + "min_lr_rate");
}

TrainerSchedule trainer_schedule(Settings& settings, std::int64_t total_steps) {
  const std::string type = settings.text("lr_scheduler_type");
  TrainerSchedule schedule{.warmup_steps = job_warmup_steps(settings, total_steps),
                           .total_steps = total_steps};
  if (type == "constant") {
    if (settings.number(warmup_key(settings)) > 0) {
      settings.note("the constant schedule has no warm-up; constant_with_warmup has");
    }
    schedule.warmup_steps = 0;
  } else if (type == "linear") {
    schedule.decay = Decay::kLinear;
  } else if (type.starts_with("cosine")) {
    const bool restarts = type == "cosine_with_restarts";
    schedule.decay = restarts ? Decay::kCosineWithRestarts : Decay::kCosine;
    if (restarts) schedule.cycles = 1;
    settings.read(kKwargs + "num_cycles", schedule.cycles);
    if (type == "cosine_with_min_lr") schedule.final_ratio = cosine_floor(settings);
  } else if (type == "polynomial") {
    schedule.decay = Decay::kPolynomial;
    schedule.final_ratio = share_of_learning_rate(settings, kKwargs + "lr_end");
    schedule.power = settings.number(kKwargs + "power");
  } else if (type == "inverse_sqrt") {
    schedule.decay = Decay::kInverseSqrt;
    if (schedule.warmup_steps > 0) schedule.timescale = schedule.warmup_steps;
    settings.read(kKwargs + "timescale", schedule.timescale);
  }
  settings.refuse_unread("lr_scheduler_kwargs", fmt::format("the {} schedule", type));
  return schedule;
}

Warmup deepspeed_warmup(Settings& settings, std::int64_t total_steps) {
  const std::string key = kSchedulerParams + "warmup_num_steps";
  const std::string job_key = warmup_key(settings);
  Warmup warmup{.logarithmic = settings.text(kSchedulerParams + "warmup_type") == "log"};
  if (!settings.has(key) && (settings.is_auto(key) || settings.has(job_key))) {
    warmup.steps = job_warmup_steps(settings, total_steps);
    settings.derive(key, std::to_string(warmup.steps), "the job's " + job_key);
    return warmup;
  }
  warmup.steps = settings.integer(key);
  if (settings.has(job_key) && (total_steps > 0 || !warmup_is_fraction(settings)) &&
      job_warmup_steps(settings, total_steps) != warmup.steps) {
    settings.refuse("{}, but {}; make them agree, or write \"auto\" in the DeepSpeed configuration", job_key,
                    key);
  }
  return warmup;
}

std::int64_t schedule_length(Settings& settings, std::int64_t total_steps) {
  const std::string key = kSchedulerParams + "total_num_steps";
  if (!settings.has(key)) {
    if (total_steps > 0) {
      settings.derive(key, std::to_string(total_steps), "the job's steps");
    }
    return total_steps;
  }
  if (total_steps > 0 && settings.integer(key) != total_steps) {
    settings.note("{}, and the schedule follows that, though the job has {} steps", settings.quote(key),
                  total_steps);
  }
  return settings.integer(key);
}

std::optional<double> peak_rate(Settings& settings, bool decays) {
  const std::string key = kSchedulerParams + "warmup_max_lr";
  if (settings.has(key)) {
    if (settings.given("learning_rate")) settings.check_agreement("learning_rate", settings.text(key), key);
    return settings.number(key);
  }
  if (decays && !settings.is_auto(key) && !settings.given("learning_rate")) {
    constexpr double kPeak = 0.001;
    settings.note(
        "WarmupDecayLR has no warmup_max_lr, so as in DeepSpeed it peaks at {}, whatever the "
        "optimizer's rate",
        kPeak);
    settings.derive(key, fmt::format("{}", kPeak), "DeepSpeed's default", Origin::kDefault);
    return kPeak;
  }
  settings.derive(key, settings.text("learning_rate"), "the learning rate");
  return std::nullopt;
}

OneCycleSchedule one_cycle(Settings& settings) {
  for (const std::string name : {"cycle_min_lr", "cycle_max_lr"}) {
    if (!settings.has(kSchedulerParams + name)) {
      throw InputError("{}, which needs a number for {} in its params",
                       settings.quote("deepspeed.scheduler.type"), name);
    }
  }
  auto cycle = read_fields<OneCycleSchedule>(settings);
  if (!settings.has(kSchedulerParams + "cycle_second_step_size")) cycle.falling_steps = cycle.rising_steps;
  if (!settings.has(kSchedulerParams + "cycle_second_stair_count"))
    cycle.falling_stairs = cycle.rising_stairs;
  return cycle;
}

ScheduleConfig deepspeed_schedule(Settings& settings, const std::string& type, std::int64_t total_steps) {
  if (type == "OneCycle") return one_cycle(settings);
  if (type == "LRRangeTest") return read_fields<RangeTestSchedule>(settings);
  if (type == "WarmupCosineLR") {
    return WarmupCosineSchedule{.warmup = deepspeed_warmup(settings, total_steps),
                                .initial_ratio = settings.number(kSchedulerParams + "warmup_min_ratio"),
                                .final_ratio = settings.number(kSchedulerParams + "cos_min_ratio"),
                                .total_steps = schedule_length(settings, total_steps)};
  }
  const bool decays = type == "WarmupDecayLR";
  return WarmupSchedule{.warmup = deepspeed_warmup(settings, total_steps),
                        .min_rate = settings.number(kSchedulerParams + "warmup_min_lr"),
                        .max_rate = peak_rate(settings, decays),
                        .decays = decays,
                        .total_steps = decays ? schedule_length(settings, total_steps) : 0};
}

/// The Trainer drops these without a word, and published command lines rely on its accepting them.
void note_overridden_keys(Settings& settings, const std::string& type) {
  const bool sets_rate = !type.starts_with("Warmup");
  for (const std::string& key :
       split(sets_rate ? "lr_scheduler_type learning_rate warmup_steps warmup_ratio" : "lr_scheduler_type")) {
    if (settings.given(key)) {
      settings.account_for(key);
      settings.note("{}, but the DeepSpeed scheduler {} takes its place", settings.quote(key), type);
    }
  }
}

}  // namespace

ScheduleConfig resolve_schedule(Settings& settings, std::int64_t total_steps) {
  if (!has_deepspeed_block(settings, "scheduler", "WarmupLR")) return trainer_schedule(settings, total_steps);
  const std::string type = settings.text("deepspeed.scheduler.type");
  ScheduleConfig schedule = deepspeed_schedule(settings, type, total_steps);
  settings.refuse_unread("deepspeed.scheduler.params", type);
  note_overridden_keys(settings, type);
  return schedule;
}

}  // namespace shardrun::config
