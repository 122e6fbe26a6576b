#include "library/step_reports.h"

#include <utility>

namespace shardrun::library {

worker::Control* StepReports::listener() const {
  return process().reporter == &shards_ ? process().control.get() : nullptr;
}

void StepReports::begin(std::int64_t finished_steps, const config::DeepSpeedConfig& config) {
  process().reporter = &shards_;
  step_began_ = std::chrono::steady_clock::now();
  if (listener() != nullptr && process().world.rank == 0) {
    protocol::RunSummary summary{.global_batch = config.batch.global,
                                 .zero_stage = config.engine.zero.stage,
                                 .precision = config.engine.precision};
    for (const auto& parameter : shards_.engine->parameters()) summary.parameters += parameter.tensor.numel();
    listener()->begin_training({.finished_steps = finished_steps,
                                .summary = summary,
                                .tensorboard_dir = config.tensorboard_dir,
                                .steps_per_print = config.steps_per_print});
  }
  enter(worker::Phase::kForward, finished_steps + 1);
}

void StepReports::enter(worker::Phase phase, std::int64_t step) const {
  if (listener() != nullptr) listener()->enter(phase, step);
}

void StepReports::add_loss(const at::Tensor& loss, double weight) {
  if (listener() == nullptr || !loss.defined()) return;
  const at::Tensor part = loss.detach().to(at::kFloat).sum().mul(weight);
  loss_ = loss_.defined() ? loss_.add(part) : part;
}

void StepReports::finish_step(std::int64_t step, const zero::StepResult& result, double learning_rate) {
  const Process& all = process();
  double loss = loss_.defined() ? std::exchange(loss_, {}).item<double>() / all.world.size : 0;
  all.collectives->all_reduce(std::span(&loss, 1), comm::Reduction::kSum);
  const auto now = std::chrono::steady_clock::now();
  const std::chrono::duration<double> seconds = now - std::exchange(step_began_, now);
  if (listener() != nullptr && all.world.rank == 0) {
    listener()->report_step({.step = step,
                             .loss = loss,
                             .grad_norm = result.grad_norm,
                             .learning_rate = learning_rate,
                             .loss_scale = result.loss_scale,
                             .skipped = result.skipped,
                             .step_seconds = seconds.count()});
  }
  enter(worker::Phase::kForward, step + 1);
}

void StepReports::checkpoint(std::int64_t step) const {
  if (listener() != nullptr && process().world.rank == 0) listener()->report_checkpoint(step);
  enter(worker::Phase::kForward, step + 1);
}

}  // namespace shardrun::library
