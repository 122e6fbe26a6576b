#pragma once

#include <memory>

#include "runtime/config/engine_config.h"
#include "runtime/offload/state_array.h"
#include "runtime/zero/context.h"
#include "runtime/zero/weights.h"

namespace shardrun::zero {

/// Stage 3. A parameter keeps its shape for life, but its storage is empty until an operator needs
/// it; then its unit is gathered from every rank's `source`. Create and destroy it on the thread that
/// runs the model.
std::unique_ptr<Weights> make_pager(Context& context, const config::ZeroConfig& config,
                                    offload::StateArray& source);

}  // namespace shardrun::zero
