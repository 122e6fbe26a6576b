#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/core/worker_state.h"
#include "proto/job_status.h"

namespace shardrun::launcher {

struct Timeouts {
  Seconds heartbeat{10};
  Seconds step{300};

  /// How often each of `world_size` workers sends a heartbeat.
  Seconds heartbeat_interval(int world_size) const;
  /// How often the coordinator must be given a Tick.
  Seconds tick_interval() const;
  /// A longer gap between events is a stall of the coordinator or the machine, and counts as this much.
  Seconds longest_gap() const;
};

/// Ranks that hold the job up.
struct Holdup {
  std::vector<int> ranks;
  /// Their heartbeats have stopped. Otherwise they are the furthest behind in a job that stands still.
  bool silent = false;
  Seconds duration{0};
  /// Long enough to be a fault, not only worth a line on the console.
  bool overdue = false;
};

/// `standstill` is the time since any worker last moved.
std::optional<Holdup> find_holdup(const Workers& workers, Seconds standstill, const Timeouts& timeouts,
                                  Seconds now);

/// The fault that an overdue holdup is, with its ranks as the suspects.
protocol::Fault diagnose(const Holdup& holdup, const Workers& workers);

/// The console's early warning.
std::string describe(const Holdup& holdup, const Workers& workers, const Timeouts& timeouts);

}  // namespace shardrun::launcher
