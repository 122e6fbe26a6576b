#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/comm/collectives.h"
#include "runtime/zero/engine.h"
#include "worker/checkpoints/checkpoints.h"
#include "worker/control/control.h"
#include "worker/workload.h"

namespace shardrun::worker {

/// All that one rank holds in one generation of a job.
struct Rank {
  Control& control;
  c10::Device device = c10::kCPU;
  std::unique_ptr<comm::Collectives> collectives;
  Workload workload;
  std::unique_ptr<zero::Engine> engine;
  /// Only in a job that trains.
  std::unique_ptr<Checkpoints> checkpoints;
  /// What `shardrun plan` would show, for an out-of-memory error.
  std::string memory_table;

  int index() const { return control.assignment().rank; }
  int world_size() const { return control.assignment().world_size; }
  bool leads() const { return index() == 0; }
  const config::Job& job() const { return workload.job; }

  /// Each parameter group's optimizer settings for the next step.
  std::vector<config::OptimizerConfig> scheduled_groups() const;
};

/// Connects to the other ranks, checks the job, and fills the engine from a checkpoint or the initial
/// weights. It fills `rank` in place, so that after a failure nothing is torn down before the report.
void start_up(Rank& rank);

}  // namespace shardrun::worker
