#pragma once

#include <cstdint>
#include <vector>

#include "runtime/data/batch.h"
#include "worker/train/training_rank.h"

namespace shardrun::worker {

// Note [Micro-batches]
// A step's rows are cut into micro-batches in order, and micro-batch j goes to rank j mod N. Its masks
// and dropout are seeded by (seed, step, j). So no rank has random state, and N changes only rounding.
struct MicroBatch {
  data::Batch batch;
  std::uint64_t dropout_seed = 0;
};

/// Micro-batches `first`, `first + stride`, ... of a step.
std::vector<MicroBatch> micro_batches(Workload& workload, std::int64_t step, int first, int stride);

/// Over all ranks.
struct StepTotals {
  PendingLoss loss;
  std::int64_t loss_terms = 0;
  std::int64_t tokens = 0;
  /// The squares of the rows' lengths, added up.
  std::int64_t token_pairs = 0;
};

/// Runs a step's forward and backward passes, and leaves its gradient in the engine. Every rank calls it.
StepTotals compute_gradient(TrainingRank& rank, std::int64_t step);

}  // namespace shardrun::worker
