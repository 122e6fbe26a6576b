#include <algorithm>
#include <cmath>

#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include "runtime/memory/cpu_allocator.h"
#include "runtime/zero/engine.h"
#include "worker/train/early_stopping.h"
#include "worker/train/evaluation.h"
#include "worker/train/gradient_step.h"
#include "worker/train/profiler.h"
#include "worker/train/utilization.h"

namespace shardrun::worker {
namespace {

class Trainer {
 public:
  explicit Trainer(TrainingRank& rank)
      : rank_(rank),
        job_(rank.job()),
        best_(rank.checkpoints ? rank.checkpoints->best() : nullptr),
        total_steps_(rank.workload.total_steps),
        step_(rank.resumed_step),
        streak_(rank.engine->counters().skipped_in_a_row),
        totals_(rank.resumed_values),
        stopping_(rank.workload, totals_) {}

  std::optional<Results> run() {
    if (rank_.checkpoints) {
      rank_.begin_training({.finished_steps = step_,
                            .total_steps = at_end() ? step_ : total_steps_,
                            .summary = rank_.workload.report_summary(),
                            .tensorboard_dir = job_.tensorboard_dir});
      if (step_ > 0 && step_ >= total_steps_) {
        rank_.control.note(
            fmt::format("nothing is left to train: the job has {} steps. Make it longer, or set "
                        "overwrite_output_dir to start again",
                        total_steps_));
      }
    }
    if (job_.eval_on_start && step_ == 0 && total_steps_ > 0 && !run_evaluation()) return std::nullopt;
    const bool judges = best_ != nullptr || stopping_.is_on();
    if (judges && step_ > 0 && !judge_step()) return std::nullopt;
    while (!at_end()) {
      take_step();
      if (!(judges ? end_judged_step() : end_step())) return std::nullopt;
    }
    if (step_ < total_steps_) note_early_stop();
    std::optional<Results> results = finish();
    if (!results || !add_predictions(*results) || !add_mismatched(*results)) return std::nullopt;
    if (!rank_.checkpoints) return results;
    rank_.checkpoints->conclude(/*discard_last=*/saves_only_to_export());
    results->merge(training_results());
    return results;
  }

  const Profiler& profiler() const { return profiler_; }

 private:
  void take_step() {
    rank_.begin_step();
    profiler_.begin_step();
    const StepTotals step = compute_gradient(rank_, step_ + 1);
    rank_.control.enter(Phase::kOptimizer, step_ + 1);
    const std::vector<config::OptimizerConfig> groups = rank_.scheduled_groups();
    const zero::StepResult result = update(groups);
    // The last save's weights have led to a good step, so they have not diverged and it may prune older ones.
    if (!result.skipped) rank_.writer->confirm();
    ++step_;
    streak_ = result.skipped ? streak_ + 1 : 0;
    const StepMetrics metrics = rank_.end_step({.step = step_,
                                                .epoch = epoch(),
                                                .learning_rate = groups.front().learning_rate,
                                                .tokens = step.tokens},
                                               step.loss, result, utilization_.ideal_seconds(step));
    profiler_.end_step();

    last_loss_ = metrics.loss;
    totals_["seconds"] += metrics.step_seconds;
    totals_["samples"] += static_cast<double>(rank_.workload.sampler->rows_of(step_).size());
    if (std::isfinite(last_loss_)) {
      totals_["loss_sum"] += last_loss_;
      totals_["loss_count"] += 1;
    }
  }

  zero::StepResult update(const std::vector<config::OptimizerConfig>& groups) {
    try {
      const profile::Span span(profile::Part::kOptimizer, "optimizer");
      return rank_.engine->step(groups);
    } catch (const zero::DivergenceError& error) {
      if (!weights_are_sound()) abandon_weights(error.what());
      rank_.writer->wait();
      throw InputError("{}", error.what());
    }
  }

  /// Steps are skipped when the weights have diverged, but also for a bad batch or too large a loss scale. To
  /// tell these apart, each rank repeats its first micro-batch of the last applied step, whose loss was
  /// finite then.
  bool weights_are_sound() {
    const c10::NoGradGuard no_grad;
    const std::vector<MicroBatch> mine = micro_batches(
        rank_.workload, std::max<std::int64_t>(step_ - streak_, 1), rank_.index(), rank_.world_size());
    double loss = 0;
    if (!mine.empty())
      loss = rank_.workload.model->forward(mine[0].batch, /*training=*/false).loss_sum.item<double>();
    rank_.engine->end_forward();
    rank_.collectives->all_reduce(std::span(&loss, 1), comm::Reduction::kSum);
    return std::isfinite(loss);
  }

  /// Ends a job whose weights have diverged, and leaves its folder so that a rerun starts before that.
  [[noreturn]] void abandon_weights(const std::string& symptom) {
    const std::int64_t step = rank_.checkpoints->set_aside_diverged();
    std::string advice;
    if (step > 0) {
      advice = fmt::format(". The last good checkpoint, checkpoint-{}, is kept to continue from", step);
      if (const char* key = start_key(job_)) advice += fmt::format("; for that, also remove {}", key);
    }
    // Not an ordinary Error, since a restart would only diverge again.
    throw InputError("{}{}", symptom, advice);
  }

  /// Steps are being skipped, and not just while fp16 looks for its loss scale.
  bool is_stuck() const {
    return streak_ > 1 && (job_.engine.precision != config::Precision::kFp16 || !std::isfinite(last_loss_));
  }

  /// A run must not pass for a success just because it ended before max_skipped_steps.
  void check_last_steps() {
    if (!weights_are_sound()) {
      abandon_weights("the run has diverged: its last weights give no finite loss. Lower the learning rate");
    }
    if (!is_stuck()) return;
    save(/*temporary=*/false);
    wait_for_save();
    throw InputError(
        "the last {} steps had non-finite gradients; check the data and the learning rate. `shardrun export` "
        "gives the model from before them",
        streak_);
  }

  // These three return false if the job is to stop.

  /// The save comes first, so that it runs beside the evaluation and outlives a failure there.
  bool end_step() {
    if (save_is_due()) save(/*temporary=*/false);
    if (obey_requests(/*by_the_clock=*/!at_end())) return false;
    return at_end() || !evaluation_is_due() || run_evaluation().has_value();
  }

  /// The evaluation comes first, so that the checkpoint knows whether it is the best, and how much patience
  /// is left.
  bool end_judged_step() {
    if (!judge_step()) return false;
    if (save_is_due()) save(/*temporary=*/false);
    return !obey_requests(/*by_the_clock=*/!at_end());
  }

  bool judge_step() {
    step_results_.reset();
    const bool counts = stopping_.is_on() && !stopping_.has_counted(step_) && evaluation_is_due();
    const bool ranks = best_ != nullptr && !best_->has_judged(step_) && (at_end() || evaluation_is_due());
    if (!counts && !ranks) return true;
    step_results_ = run_evaluation();
    if (!step_results_) return false;
    if (counts) {
      // Ranks that disagreed by a rounding would stop at different steps.
      double value = rank_.leads() ? step_results_->at(job_.early_stopping.metric) : 0;
      rank_.collectives->all_reduce(std::span(&value, 1), comm::Reduction::kSum);
      stopping_.count(step_, value);
    }
    if (!ranks) return true;
    const bool lasting = job_.save.strategy == config::Interval::kBest || at_end() || save_is_due();
    if ((lasting || job_.best.load_at_end) && best_->judge(step_, *step_results_)) save(!lasting);
    return true;
  }

  void note_early_stop() {
    rank_.control.note(fmt::format(
        "training stopped early, after step {} of {}: {}{}", step_, total_steps_, stopping_.reason(),
        step_ == rank_.resumed_step ? ". To go on, raise early_stopping_patience" : ""));
  }

  /// Agrees with the other ranks on what has been asked, and does it. Returns whether to stop.
  /// A step is saved once, so the clock must not get ahead of a save that is meant to last.
  bool obey_requests(bool by_the_clock) {
    const Wanted wanted = rank_.policy->agree(by_the_clock && !is_stuck() ? job_.save.seconds : 0);
    if (rank_.checkpoints && wanted.save()) {
      save(/*temporary=*/!wanted.requested);
      if (wanted.requested && streak_ == 0 && weights_are_sound()) rank_.writer->confirm();
      if (wanted.requested) wait_for_save();
    }
    return wanted.stop;
  }

  bool interrupts_evaluation() {
    const bool stop = obey_requests(/*by_the_clock=*/false);
    rank_.control.enter(Phase::kEvaluating, step_);
    return stop;
  }

  /// Unset if the job is to stop.
  std::optional<Results> run_evaluation() {
    if (!rank_.workload.data.validation) return Results{};
    std::optional<Results> results =
        evaluate(rank_, rank_.workload.data, step_, [this] { return interrupts_evaluation(); });
    if (results && rank_.leads()) rank_.control.report_evaluation(step_, *results);
    return results;
  }

  // These two return false if the job is to stop. Their names for GLUE's files and results are run_glue.py's.

  bool add_predictions(Results& results) {
    if (!rank_.workload.data.test) return true;
    const std::string& task = job_.data.dataset.glue_task;
    std::optional<Results> predicted = predict(rank_, rank_.workload.data, task.empty() ? "" : '_' + task,
                                               step_, [this] { return interrupts_evaluation(); });
    if (predicted) results.merge(*predicted);
    return predicted.has_value();
  }

  bool add_mismatched(Results& results) {
    const data::Data* data = rank_.workload.mismatched.get();
    const auto interrupted = [this] { return interrupts_evaluation(); };
    const auto add = [&](const std::optional<Results>& more) {
      for (const auto& [name, value] : more.value_or(Results())) results[name + "_mm"] = value;
      return more.has_value();
    };
    if (data == nullptr) return true;
    return (!data->validation || add(evaluate(rank_, *data, step_, interrupted))) &&
           (!data->test || add(predict(rank_, *data, "_mnli-mm", step_, interrupted)));
  }

  void save(bool temporary) {
    rank_.control.enter(Phase::kSaving, step_);
    stopping_.record(totals_);
    rank_.checkpoints->save(step_, totals_, temporary);
    rank_.policy->note_save();
  }

  void wait_for_save() {
    rank_.control.enter(Phase::kSaving, step_);
    rank_.writer->wait();
  }

  /// Saves, exports and evaluates the final model. Unset if the job is to stop.
  std::optional<Results> finish() {
    if (!rank_.checkpoints) return run_evaluation();
    check_last_steps();
    // The writers' buffers would otherwise come on top of the training steps' cached peak.
    memory::release_cached_memory();
    if (job_.save.strategy != config::Interval::kNever || saves_only_to_export())
      save(saves_only_to_export());
    rank_.writer->confirm();
    wait_for_save();
    const bool went_back = job_.best.load_at_end && load_best();
    export_model(went_back);
    // These figures belong to an earlier step, so they are not reported as this one's.
    if (went_back)
      return evaluate(rank_, rank_.workload.data, step_, [this] { return interrupts_evaluation(); });
    return step_results_ ? step_results_ : run_evaluation();
  }

  bool saves_only_to_export() const {
    return job_.save.strategy == config::Interval::kNever && rank_.checkpoints->exports_in_place();
  }

  void export_model(bool went_back) {
    rank_.control.enter(Phase::kExporting, step_);
    try {
      rank_.checkpoints->export_model(step_);
    } catch (const InputError& error) {
      if (!went_back) save(/*temporary=*/false);
      wait_for_save();
      throw InputError("the model was not exported: {}. Its checkpoint is kept{}", error.what(),
                       rank_.workload.graph ? "" : "; run the job again with a wider export_dtype");
    }
  }

  /// Returns whether the weights changed.
  bool load_best() {
    const auto& holder = best_->holder();
    if (!holder) {
      rank_.control.note(
          fmt::format("no evaluation gave a finite {}, so the model has the last weights", job_.best.metric));
      return false;
    }
    rank_.control.note(fmt::format("the model is that of {}, which has the {}: {:.5g}",
                                   best_->path().string(), best_->criterion(), holder->value));
    if (holder->step == step_) return false;
    rank_.control.enter(Phase::kLoading, step_);
    rank_.checkpoints->load_best();
    return true;
  }

  bool due(config::Interval interval, double steps) const {
    if (interval == config::Interval::kEpoch) return step_ % rank_.workload.sampler->steps_per_epoch() == 0;
    if (interval != config::Interval::kSteps) return false;
    const double every = steps < 1 ? std::ceil(steps * static_cast<double>(total_steps_)) : steps;
    return step_ % std::max<std::int64_t>(std::llround(every), 1) == 0;
  }

  /// A run that is stuck has nothing new to save.
  bool save_is_due() const { return due(job_.save.strategy, job_.save.steps) && !is_stuck(); }

  bool evaluation_is_due() const {
    const double done = job_.eval_strategy == config::Interval::kEpoch ? epoch() : static_cast<double>(step_);
    return due(job_.eval_strategy, job_.eval_steps) && done >= job_.eval_delay;
  }

  bool at_end() const { return step_ >= total_steps_ || stopping_.has_stopped(); }

  double epoch() const {
    return static_cast<double>(step_) / static_cast<double>(rank_.workload.sampler->steps_per_epoch());
  }

  Results training_results() {
    const double seconds = totals_["seconds"];
    Results results{{"epoch", epoch()},
                    {"train_loss", totals_["loss_sum"] / totals_["loss_count"]},
                    {"train_runtime", seconds},
                    {"train_samples", static_cast<double>(rank_.workload.data.train->size())},
                    {"train_samples_per_second", totals_["samples"] / seconds},
                    {"train_steps_per_second", static_cast<double>(step_) / seconds},
                    {"skipped_steps", static_cast<double>(rank_.engine->counters().skipped_steps)}};
    if (best_ != nullptr && best_->holder()) {
      results["best_global_step"] = static_cast<double>(best_->holder()->step);
      results["best_metric"] = best_->holder()->value;
    }
    return results;
  }

  TrainingRank& rank_;
  const config::Job& job_;
  /// Null if the job ranks no evaluations.
  BestCheckpoint* best_;
  std::int64_t total_steps_;
  /// Finished steps.
  std::int64_t step_;
  /// How many of the latest of them were skipped.
  std::int64_t streak_;
  double last_loss_ = 0;
  /// Running sums over the whole run, carried by its checkpoints.
  LoopValues totals_;
  EarlyStopping stopping_;
  /// Set if this step has been evaluated in order to judge it.
  std::optional<Results> step_results_;
  Profiler profiler_{rank_};
  Utilization utilization_{rank_};
};

}  // namespace

std::optional<Results> train(TrainingRank& rank) {
  Trainer trainer(rank);
  std::optional<Results> results = trainer.run();
  trainer.profiler().write();
  return results;
}

}  // namespace shardrun::worker
