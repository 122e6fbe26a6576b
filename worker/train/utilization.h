#pragma once

#include <optional>

#include "worker/train/gradient_step.h"

namespace shardrun::worker {

/// Model FLOPs utilisation: the arithmetic that a step needs, over what the GPUs could do in its time. All
/// ranks are taken to have this one's model of GPU.
class Utilization {
 public:
  explicit Utilization(const TrainingRank& rank);

  /// What the step would take at the peak rate. Unset unless the device is a GPU whose peak is known.
  std::optional<double> ideal_seconds(const StepTotals& step) const;

 private:
  models::Arithmetic arithmetic_;
  /// In FLOP/s, over all ranks.
  std::optional<double> peak_;
};

}  // namespace shardrun::worker
