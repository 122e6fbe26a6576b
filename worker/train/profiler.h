#pragma once

#include <cstdint>
#include <optional>

#include "runtime/base/profile.h"
#include "worker/train/training_rank.h"

namespace shardrun::worker {

/// Records the training steps of a job with `profile`, and does nothing in any other.
class Profiler {
 public:
  explicit Profiler(TrainingRank& rank);

  void begin_step();
  void end_step();

  /// Writes this rank's trace and breakdown. Rank 0's breakdown also goes to the console.
  void write() const;

 private:
  TrainingRank& rank_;
  std::optional<profile::Span> step_;
  std::int64_t steps_ = 0;
};

}  // namespace shardrun::worker
