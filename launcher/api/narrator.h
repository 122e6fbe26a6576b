#pragma once

#include <cstddef>
#include <functional>
#include <utility>

#include "launcher/api/journal.h"
#include "launcher/core/actions.h"
#include "proto/job_status.h"

namespace shardrun::launcher {

/// Turns the coordinator's actions into the events of Job.Watch.
class Narrator {
 public:
  Narrator(Journal& journal, std::function<protocol::JobStatus()> status)
      : journal_(journal), status_(std::move(status)) {}

  void observe(const Action& action);
  void end();

 private:
  // The coordinator has no action for a fault or a change of state, so these two read them from the status.
  void tell_state(const protocol::JobStatus& status);
  /// Call it when a generation is over. Until then, the coordinator may replace a fault with its deeper
  /// cause.
  void tell_faults(const protocol::JobStatus& status);
  void tell(const std::function<void(v1::JobEvent&)>& fill);

  Journal& journal_;
  std::function<protocol::JobStatus()> status_;
  int generation_ = 0;
  std::size_t faults_told_ = 0;
  protocol::JobState state_told_ = protocol::JobState::kStarting;
};

}  // namespace shardrun::launcher
