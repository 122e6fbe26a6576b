#include "worker/train/trainer.h"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "runtime/memory/cpu_allocator.h"
#include "runtime/zero/divergence_error.h"
#include "worker/train/checkpoints/best_checkpoint.h"
#include "worker/train/divergence.h"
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
        total_steps_(rank.workload.total_steps) {
    if (rank.checkpoints && rank.checkpoints->resume_point()) {
      step_ = rank.checkpoints->resume_point()->step;
      totals_ = rank.checkpoints->resume_point()->values;
      streak_ = rank.engine->counters().skipped_in_a_row;
    }
  }

  std::optional<Results> run() {
    if (rank_.checkpoints) {
      rank_.begin_training({.finished_steps = step_,
                            .total_steps = std::max(step_, total_steps_),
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
    if (best_ != nullptr && step_ > 0 && !judge_step()) return std::nullopt;
    while (step_ < total_steps_) {
      take_step();
      if (!(best_ != nullptr ? end_judged_step() : end_step())) return std::nullopt;
    }
    std::optional<Results> results = finish();
    if (!results) return std::nullopt;
    if (rank_.workload.data.test) {
      std::optional<Results> predicted = predict(rank_, step_, [this] { return interrupts_evaluation(); });
      if (!predicted) return std::nullopt;
      results->merge(*predicted);
    }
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
      if (!weights_are_sound()) abandon_weights(rank_, error.what());
      rank_.writer->wait();
      throw InputError("{}", error.what());
    }
  }

  /// The rows of the last step that was applied had a finite loss before it.
  bool weights_are_sound() { return gives_finite_loss(rank_, std::max<std::int64_t>(step_ - streak_, 1)); }

  /// Steps are being skipped, and not just while fp16 looks for its loss scale.
  bool is_stuck() const {
    return streak_ > 1 && (job_.engine.precision != config::Precision::kFp16 || !std::isfinite(last_loss_));
  }

  /// A run must not pass for a success just because it ended before max_skipped_steps.
  void check_last_steps() {
    if (!weights_are_sound()) {
      abandon_weights(rank_,
                      "the run has diverged: its last weights give no finite loss. Lower the learning rate");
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

  /// The evaluation comes first, so that the checkpoint knows whether it is the best.
  bool end_judged_step() {
    if (!judge_step()) return false;
    if (save_is_due()) save(/*temporary=*/false);
    return !obey_requests(/*by_the_clock=*/!at_end());
  }

  bool judge_step() {
    step_results_.reset();
    if (best_->has_judged(step_) || !(at_end() || evaluation_is_due())) return true;
    step_results_ = run_evaluation();
    if (!step_results_) return false;
    const bool lasting = job_.save.strategy == config::Interval::kBest || at_end() || save_is_due();
    if ((lasting || job_.best.load_at_end) && best_->judge(step_, *step_results_)) save(!lasting);
    return true;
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
    std::optional<Results> results = evaluate(rank_, step_, [this] { return interrupts_evaluation(); });
    if (results && rank_.leads()) rank_.control.report_evaluation(step_, *results);
    return results;
  }

  void save(bool temporary) {
    rank_.control.enter(Phase::kSaving, step_);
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
    if (went_back) return evaluate(rank_, step_, [this] { return interrupts_evaluation(); });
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

  bool at_end() const { return step_ >= total_steps_; }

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
  std::int64_t step_ = 0;
  /// How many of the latest of them were skipped.
  std::int64_t streak_ = 0;
  double last_loss_ = 0;
  /// Running sums over the whole run, carried by its checkpoints.
  LoopValues totals_;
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
