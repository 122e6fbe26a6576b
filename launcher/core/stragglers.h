#pragma once

#include <optional>

#include "launcher/core/worker_state.h"
#include "proto/job_status.h"

namespace shardrun::launcher {

/// Finds a rank that the others keep waiting for. Ranks move in lockstep, so their steps take equally
/// long; what differs is the share of a step that each spends working and not waiting.
class StragglerWatch {
 public:
  /// Call it after each finished step.
  void observe(const Workers& workers, Seconds now);

  /// The rank that was clearly the slowest in each of the last few windows of time.
  std::optional<protocol::Straggler> straggler() const;

 private:
  std::optional<protocol::Straggler> slowest_in_window(const Workers& workers) const;

  Workers at_window_start_;
  Seconds window_start_{0};
  std::optional<protocol::Straggler> slowest_;
  int windows_in_a_row_ = 0;
};

}  // namespace shardrun::launcher
