#pragma once

#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "kernels/optimizers/base/optimizer.h"
#include "runtime/config/engine_config.h"

namespace shardrun::optim {

/// PyTorch's names for the fp32 arrays that this optimizer keeps per element. They start as zeros.
std::vector<std::string> moment_names(const config::OptimizerConfig& config);

/// Flat, contiguous runs of equal length on one device, at any element offset. All but `compute` are fp32.
struct Segment {
  at::Tensor master;
  at::Tensor gradient;
  std::vector<at::Tensor> moments;
  /// Optional: receives the new master, rounded to its type.
  at::Tensor compute;
};

using kernels::Step;

/// One fused pass: unscale, clip, update, and write `compute`. On a GPU it only enqueues.
void update(const config::OptimizerConfig& config, const Step& step, const Segment& segment);

/// Lamb needs norms of whole parameters before it can update. This changes no state, and adds the
/// segment's sums of squares of the master and of the update to `sums`: two doubles on its device.
void add_lamb_norms(const config::OptimizerConfig& config, const Step& step, const Segment& segment,
                    const at::Tensor& sums);

float trust_ratio(const config::OptimizerConfig& config, double master_squares, double update_squares);

}  // namespace shardrun::optim
