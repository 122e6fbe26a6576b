#pragma once

#include <cstdint>
#include <string>

#include "worker/train/training_rank.h"

// Steps are skipped when the weights have diverged, but also for a bad batch or too large a loss scale. These
// tell the two apart. Every rank calls them, between steps.
namespace shardrun::worker {

/// Whether the weights give a finite loss on each rank's first micro-batch of `step`.
bool gives_finite_loss(TrainingRank& rank, std::int64_t step);

/// Ends a job whose weights have diverged, and leaves its folder so that a rerun continues from before that.
[[noreturn]] void abandon_weights(TrainingRank& rank, const std::string& symptom);

}  // namespace shardrun::worker
