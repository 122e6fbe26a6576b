#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "proto/worker_types.h"

namespace shardrun::protocol {

enum class JobState { kStarting, kRunning, kRecovering, kSucceeded, kFailed, kStopped };

enum class FaultKind {
  kBadInput,
  /// The worker reported an exception.
  kError,
  /// It exited without reporting an error.
  kCrash,
  kOutOfMemory,
  /// A signal from outside ended it.
  kKilled,
  /// Its heartbeats stopped.
  kFrozen,
  /// Its heartbeats go on, but the job does not.
  kHang,
  /// Ranks lost each other, and no cause turned up.
  kLostPeer,
  /// The coordinator or an agent could not go on.
  kCoordinator,
  /// A node's agent died or fell silent. `host` names it, and `suspects` are its ranks.
  kLostNode,
};

/// Why a generation ended early.
struct Fault {
  FaultKind kind = FaultKind::kError;
  /// Unset when no single rank is to blame.
  std::optional<int> rank;
  std::string host;
  Position position;
  std::string cause;
  std::string log_tail;
  std::vector<int> suspects;
  /// The ranks that ended only because of it.
  std::vector<int> consequences;
  int generation = 0;
};

struct WorkerStatus {
  int rank = 0;
  std::string host;
  int pid = 0;
  Position position;
  bool alive = false;
  double silent_seconds = 0;
  /// Resident host memory; 0 if unknown.
  std::int64_t memory_bytes = 0;
};

struct Straggler {
  int rank = 0;
  /// Its working time over that of a typical other rank.
  double slowdown = 1;
};

struct JobStatus {
  JobState state = JobState::kStarting;
  std::int64_t step = 0;
  std::int64_t total_steps = 0;
  int restarts = 0;
  std::int64_t skipped_steps = 0;
  std::optional<double> loss;
  std::optional<std::int64_t> checkpoint_step;
  bool stopping = false;
  std::vector<WorkerStatus> workers;
  /// Ranks that have been holding the job up for a while.
  std::vector<int> waiting_for;
  std::optional<Straggler> straggler;
  /// Oldest first. In a failed job, the last one ended it.
  std::vector<Fault> faults;
  std::string output_dir;
  /// The coordinator's address and process.
  std::string address;
  int pid = 0;
  /// Where the job's last save went.
  std::string checkpoint_path;
  /// Why a program cannot be made to save just now; empty if it can.
  std::string cannot_save;
};

}  // namespace shardrun::protocol
