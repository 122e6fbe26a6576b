#pragma once

#include <memory>

#include "runtime/zero/state/full_array.h"
#include "runtime/zero/weights/parameter_storage.h"

namespace shardrun::zero {

/// The weights of stages 0 to 2, which every rank keeps whole in the two arrays. Where the optimizer is
/// sharded, the ranks all-gather their shards after each update.
std::unique_ptr<Weights> make_replicated_weights(Context& context, ParameterStorages& storages,
                                                 const FullArray& training, const FullArray& frozen);

}  // namespace shardrun::zero
