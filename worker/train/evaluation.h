#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "worker/train/training_rank.h"

/// Passes without gradients, which take each row exactly once. Every rank makes them. Between batches all
/// ranks ask `interrupted`, and there is no result if it says yes.
namespace shardrun::worker {

/// Over the validation rows.
std::optional<Results> evaluate(TrainingRank& rank, const data::Data& data, std::int64_t step,
                                const std::function<bool()>& interrupted);

/// Over the test rows. Writes the files of predictions, with `suffix` before the dot of their names.
std::optional<Results> predict(TrainingRank& rank, const data::Data& data, const std::string& suffix,
                               std::int64_t step, const std::function<bool()>& interrupted);

}  // namespace shardrun::worker
