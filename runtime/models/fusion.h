#pragma once

#include "runtime/models/block.h"
#include "runtime/ops/attention.h"

// The fused kernels, made differentiable. See Note [Deferred steps].

namespace shardrun::models {

/// Whether the fused kernels take its type. An ONNX graph may compute in others.
bool has_kernels(const at::Tensor& tensor);

at::Tensor normalized(Deferred input, const ops::Norm& norm);

/// curve(input) x factor. The factor may be undefined.
at::Tensor activated(Deferred input, ops::Curve curve, const at::Tensor& factor = {});

/// The result has the query's shape, with each token's heads side by side in memory.
at::Tensor attended_on_cpu(const ops::AttentionOperands& operands, const ops::AttentionRules& rules);

/// From [rows, heads, tokens, head width] to a row for each token.
inline at::Tensor joined(const at::Tensor& heads) { return heads.transpose(1, 2).flatten(2).flatten(0, 1); }

/// What a backward pass allocates to sum one parameter's gradient; see Note [Sums by band].
std::int64_t band_bytes(const Extent& extent);

}  // namespace shardrun::models
