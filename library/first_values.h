#pragma once

#include <vector>

#include "runtime/zero/engine.h"

namespace shardrun::library {

/// Gives each of a new engine's parameters rank 0's values, unless those are undefined or a placeholder. It
/// goes one at a time, so that each of the old tensors is freed as its shard fills. Every rank calls it.
void fill(zero::Engine& engine, std::vector<at::Tensor> values);

}  // namespace shardrun::library
