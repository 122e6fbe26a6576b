#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "worker/train/training_rank.h"

/// Passes without gradients, which take each row exactly once. Every rank makes them. Between batches all
/// ranks ask `interrupted`, and there is no result if it says yes.
namespace shardrun::worker {

/// The results of an evaluation that say how good the model is.
std::vector<std::string_view> score_names(config::Task task);

/// Over the validation rows.
std::optional<Results> evaluate(TrainingRank& rank, std::int64_t step,
                                const std::function<bool()>& interrupted);

/// Over the test rows. Writes predict_results.txt.
std::optional<Results> predict(TrainingRank& rank, std::int64_t step,
                               const std::function<bool()>& interrupted);

}  // namespace shardrun::worker
