#pragma once

#include <string>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

#include "kernels/optimizers/base/optimizer.h"
#include "runtime/config/engine_config.h"

namespace shardrun::optim {

/// PyTorch's names for the arrays that this optimizer's element-wise update keeps. They start as zeros.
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

/// The same for 8-bit AdamW. The segment's only moment is its QuantisedBlocks, as int32. It starts at
/// `first_element` of its parameter, which is on a block's boundary.
void update_quantised(const config::OptimizerConfig& config, const Step& step, const Segment& segment,
                      std::string_view parameter, std::int64_t first_element);

/// Muon's step is these two, with orthogonalise() between them. The first advances the momentum and writes
/// the bf16 `direction`, and needs only the segment's gradient and one moment. The second needs only its
/// master, and writes `compute` too.
void muon_direction(const config::OptimizerConfig& config, const Step& step, const Segment& segment,
                    const at::Tensor& direction);
void muon_update(const config::OptimizerConfig& config, const Step& step, const Segment& segment,
                 const at::Tensor& orthogonalised);

/// Lamb needs norms of whole parameters before it can update. This changes no state, and adds the
/// segment's sums of squares of the master and of the update to `sums`: two doubles on its device.
void add_lamb_norms(const config::OptimizerConfig& config, const Step& step, const Segment& segment,
                    const at::Tensor& sums);

float trust_ratio(const config::OptimizerConfig& config, double master_squares, double update_squares);

}  // namespace shardrun::optim
