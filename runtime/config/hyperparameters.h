#pragma once

#include "kernels/optimizers/base/registry.h"
#include "runtime/config/engine_config.h"

namespace shardrun::config {

inline const kernels::Optimizer& optimizer_of(OptimizerKind kind) {
  return kernels::optimizers().at(static_cast<int>(kind));
}

OptimizerConfig defaults_of(OptimizerKind kind);

/// The result refers to `config`.
inline kernels::Hyperparameters values_of(const OptimizerConfig& config) {
  return [&config](std::string_view name) { return config.get(name); };
}

}  // namespace shardrun::config
