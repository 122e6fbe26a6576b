#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "worker/train/workload.h"

namespace shardrun::worker {

/// Counts evaluations that bring no gain, as the Trainer's EarlyStoppingCallback does. A gain within the
/// threshold counts as none, yet it becomes the value to beat.
class EarlyStopping {
 public:
  using Values = std::map<std::string, double>;

  /// Continues from what record() put in a checkpoint's values, unless that was measured by another metric or
  /// on other rows. With a patience of 0 it never stops.
  EarlyStopping(const Workload& run, const Values& saved);

  bool is_on() const { return config_.patience > 0; }
  bool has_stopped() const { return is_on() && misses_ >= config_.patience; }
  /// A stop can interrupt an evaluation, so a checkpoint may be saved before its own step is counted.
  bool has_counted(std::int64_t step) const { return counted_step_ == step; }

  void count(std::int64_t step, double value);
  void record(Values& values) const;

  /// Such as "eval_loss has not improved in 3 evaluations".
  std::string reason() const;

 private:
  config::EarlyStoppingConfig config_;
  /// A hash of the metric and the rows, which is short enough for a double to hold.
  double basis_ = 0;
  /// 0 until the first evaluation.
  std::int64_t counted_step_ = 0;
  std::int64_t misses_ = 0;
  /// Unset until a value has been finite.
  std::optional<double> best_;
};

}  // namespace shardrun::worker
