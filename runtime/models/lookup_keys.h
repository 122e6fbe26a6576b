#pragma once

#include <cstdint>
#include <vector>

#include "runtime/models/block.h"

namespace shardrun::models {

/// For each token of the pass, the row of the embedding that it looks up.
std::vector<std::int64_t> lookup_keys(const Pass& pass, LookupKey key, const EmbeddingOptions& embedding);

}  // namespace shardrun::models
