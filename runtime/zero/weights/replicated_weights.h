#pragma once

#include <memory>

#include "runtime/zero/state/full_array.h"
#include "runtime/zero/weights/parameter_storages.h"

namespace shardrun::zero {

/// Stages 0-2: the parameters live in the two arrays, and owners publish their slices after each update.
std::unique_ptr<Weights> make_replicated_weights(Context& context, ParameterStorages& storages,
                                                 const FullArray& training, const FullArray& frozen);

}  // namespace shardrun::zero
