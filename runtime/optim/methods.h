#pragma once

#include <string>
#include <vector>

#include "kernels/optimizers/base/optimizer.h"
#include "runtime/base/state.h"
#include "runtime/config/engine_config.h"

namespace shardrun::optim {

using kernels::Method;

/// How the optimizer updates a parameter. 8-bit AdamW keeps fp32 moments for embeddings and small tensors, as
/// the Trainer does. Muon takes the hidden matrices and the experts' stacks of them. It goes by names, so
/// that a model's checkpoints are the same however it is run. `in_head` marks a head of any name.
Method method_for(const config::OptimizerConfig& config, const ParameterShape& parameter, bool in_head);

/// PyTorch's names for the moments of a parameter that is updated by that method.
std::vector<std::string> moment_names(const config::OptimizerConfig& config, Method method);

}  // namespace shardrun::optim
