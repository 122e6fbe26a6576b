#pragma once

#include <cstdint>
#include <vector>

#include "runtime/data/batch.h"

namespace shardrun::hosted {

/// Cuts a causal model's batch into batches of rows of similar length, which have less padding. It finds the
/// fewest padded tokens, where each batch counts as `overhead` more. None has over `most_tokens` with its
/// padding, unless it is one row.
std::vector<data::Batch> split_batch(const data::Batch& batch, std::int64_t overhead,
                                     std::int64_t most_tokens);

}  // namespace shardrun::hosted
