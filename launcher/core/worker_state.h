#pragma once

#include <optional>
#include <vector>

#include "launcher/core/events.h"
#include "proto/worker_types.h"

namespace shardrun::launcher {

/// What the coordinator knows of one rank in the present generation.
struct WorkerState {
  int rank = 0;
  /// 0 until it is spawned.
  int pid = 0;
  /// It runs a program of the user's, which need not join.
  bool is_program = false;
  bool joined = false;
  bool suspended = false;
  bool exited = false;
  bool lost_peer = false;
  std::optional<protocol::Outcome> outcome;
  protocol::Heartbeat beat;
  /// When it was last heard, or else spawned.
  Seconds heard_at{0};

  /// Whether its silence means anything.
  bool owes_heartbeats() const { return !is_program || joined || suspended; }
  bool at_work() const { return !exited && !outcome && !lost_peer; }
};

/// Indexed by rank.
using Workers = std::vector<WorkerState>;

}  // namespace shardrun::launcher
