#pragma once

#include <optional>

#include "worker/train/evaluation.h"
#include "worker/train/training_rank.h"

namespace shardrun::worker {

/// Trains, evaluates and exports, from wherever start_up() left the rank. There is no result if the job
/// was asked to stop; its checkpoint is then whole.
std::optional<Results> train(TrainingRank& rank);

}  // namespace shardrun::worker
