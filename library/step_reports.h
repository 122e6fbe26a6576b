#pragma once

#include <chrono>

#include "library/process.h"

namespace shardrun::library {

/// Tells the coordinator of `shardrun run`, if there is one, how an engine's training goes. Of several
/// engines, the newest that trains does.
class StepReports {
 public:
  explicit StepReports(const Shards& shards) : shards_(shards) {}

  void begin(std::int64_t finished_steps, const config::DeepSpeedConfig& config);
  void enter(worker::Phase phase, std::int64_t step) const;
  void add_loss(const at::Tensor& loss, double weight);
  /// Every rank calls it, right after the step.
  void finish_step(std::int64_t step, const zero::StepResult& result, double learning_rate);
  void checkpoint(std::int64_t step) const;

 private:
  /// Null where there is nobody to tell.
  worker::Control* listener() const;

  const Shards& shards_;
  at::Tensor loss_;
  std::chrono::steady_clock::time_point step_began_;
};

}  // namespace shardrun::library
