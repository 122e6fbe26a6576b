#pragma once

#include "worker/rank.h"

namespace shardrun::worker {

/// Runs a few steps through the engine while rank 0 repeats each on a whole model with plain autograd,
/// and throws an Error that names the first parameter whose gradients differ. Every rank calls it.
void verify(Rank& rank);

}  // namespace shardrun::worker
