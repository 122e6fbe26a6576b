#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/config/engine_config.h"

namespace shardrun::optim {

/// Brings the singular values of each matrix of a bf16 batch near 1, in place. It rounds wherever
/// torch.optim.Muon does, and takes `ns_steps` and `ns_eps` from Muon's `config`. On a GPU it only enqueues.
void orthogonalise(const config::OptimizerConfig& config, const at::Tensor& matrices);

}  // namespace shardrun::optim
