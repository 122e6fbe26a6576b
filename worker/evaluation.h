#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "worker/rank.h"

namespace shardrun::worker {

/// Figures under the Trainer's names.
using Results = std::map<std::string, double>;

/// Counts each validation sample exactly once. Every rank calls it. Between batches all ranks ask
/// `interrupted`, and there is no result if it says yes.
std::optional<Results> evaluate(Rank& rank, std::int64_t step, const std::function<bool()>& interrupted);

}  // namespace shardrun::worker
