#pragma once

#include <memory>

#include "runtime/config/engine_config.h"
#include "runtime/zero/state/state_arrays.h"
#include "runtime/zero/weights/parameter_storage.h"

namespace shardrun::zero {

/// The weights of stage 3. When an operator needs a parameter that is evicted, its unit is gathered from the
/// shards in every rank's `arrays`, in the compute type; see Note [Demand paging].
std::unique_ptr<Weights> make_sharded_weights(Context& context, const config::ZeroConfig& config,
                                              ParameterStorages& storages, const StateArrays& arrays);

}  // namespace shardrun::zero
