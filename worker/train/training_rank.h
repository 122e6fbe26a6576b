#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "worker/rank/rank.h"
#include "worker/train/checkpoints/checkpoints.h"
#include "worker/train/workload.h"

namespace shardrun::worker {

using protocol::Results;

/// A rank of `shardrun train` or `verify`, with all that it holds in one generation of the job.
struct TrainingRank : Rank {
  using Rank::Rank;

  Workload workload;
  std::unique_ptr<zero::Engine> engine;
  /// Only in a job that trains.
  std::unique_ptr<Checkpoints> checkpoints;
  /// From the checkpoint that the job continues, if any.
  std::int64_t resumed_step = 0;
  LoopValues resumed_values;
  /// What `shardrun plan` would show, for an out-of-memory error.
  std::string memory_table;

  const config::Job& job() const { return workload.job; }

  /// Each parameter group's optimizer settings for the next step.
  std::vector<config::OptimizerConfig> scheduled_groups() const;
};

/// Connects to the other ranks, checks the job, and fills the engine from a checkpoint or the initial
/// weights. It fills `rank` in place, so that after a failure nothing is torn down before the report.
void start_up(TrainingRank& rank);

/// Trains, evaluates and exports, from wherever start_up() left the rank. There is no result if the job
/// was asked to stop; its checkpoint is then whole.
std::optional<Results> train(TrainingRank& rank);

/// Runs a few steps through the engine while rank 0 repeats each on a whole model with plain autograd,
/// and throws an Error that names the first parameter whose gradients differ. Every rank calls it.
void verify(TrainingRank& rank);

}  // namespace shardrun::worker
