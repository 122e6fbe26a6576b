#pragma once

#include <memory>

#include "runtime/config/engine_config.h"
#include "runtime/zero/state/state_arrays.h"
#include "runtime/zero/weights/parameter_storages.h"

namespace shardrun::zero {

/// Stage 3. A parameter keeps its shape for life, but its storage is empty until an operator needs
/// it; then its unit is gathered from every rank's arrays.
std::unique_ptr<Weights> make_sharded_weights(Context& context, const config::ZeroConfig& config,
                                              ParameterStorages& storages, const StateArrays& arrays);

}  // namespace shardrun::zero
