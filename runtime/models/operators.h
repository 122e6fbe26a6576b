#pragma once

#include <ATen/core/Tensor.h>

// The arithmetic of the blocks, for callers that hold their own parameters. Each is differentiable once,
// takes tensors of any rank, and makes its sums over tokens in fp32. A bias or mask may be undefined.

namespace shardrun::models {

/// Dropout, drawn from the device's default generator.
at::Tensor dropped(const at::Tensor& input, double probability);

/// A linear layer. `weight` is [out, in], or [in, out] if `transposed`.
at::Tensor projected(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                     bool transposed = false);

/// Layer normalisation over the last dimension. Without a bias, it is an RMS norm.
at::Tensor normalized(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                      double epsilon);

/// GELU, or its `approximate` form with tanh.
at::Tensor gelu(const at::Tensor& input, bool approximate);

struct Mixing {
  /// Multiplies the scores.
  double scale = 1;
  double dropout = 0;
  /// Only without a mask, which must otherwise hide the later tokens itself.
  bool causal = false;
};

/// Attention over operands of [rows, heads, length, head width]. Groups of queries may share one head of
/// keys and values. `mask` is added to the scores, and must leave each query a key.
at::Tensor attended(at::Tensor query, at::Tensor key, at::Tensor value, at::Tensor mask,
                    const Mixing& mixing);

}  // namespace shardrun::models
