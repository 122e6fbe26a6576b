#pragma once

#include "worker/train/training_rank.h"

namespace shardrun::worker {

/// Runs a few steps through the engine while rank 0 repeats each on a whole model with plain autograd,
/// and throws an Error that names the first parameter whose gradients differ. Every rank calls it.
void verify(TrainingRank& rank);

}  // namespace shardrun::worker
