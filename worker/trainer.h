#pragma once

#include <optional>

#include "worker/evaluation.h"
#include "worker/rank.h"

namespace shardrun::worker {

/// Trains, evaluates and exports, from wherever start_up() left the rank. There is no result if the job
/// was asked to stop; its checkpoint is then whole.
std::optional<Results> train(Rank& rank);

}  // namespace shardrun::worker
