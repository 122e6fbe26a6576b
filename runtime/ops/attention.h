#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

#include "runtime/ops/dropout.h"

// Attention on the CPU, outside autograd. It computes in fp32, and keeps nothing for the backward pass.

namespace shardrun::ops {

/// Each is [rows, heads, tokens, head width] with any strides but the last, and all have one type.
struct AttentionOperands {
  at::Tensor query;
  /// A group of queries' heads may share one of these.
  at::Tensor key;
  at::Tensor value;
  /// Optional: [1, heads, 2 length - 1, head width], for each distance (query less key) from 1 - length up. A
  /// score gains its key times the position query, and its query times the position key.
  at::Tensor position_query;
  at::Tensor position_key;
};

struct AttentionRules {
  /// Multiplies the scores.
  double scale = 1;
  Dropout dropout;
  bool causal = false;
  /// Unless it is 0, a causal query sees only this many keys, its own included.
  std::int64_t window = 0;
  /// Optional, and not with `starts`: added to the scaled scores, to whose shape it is broadcast. A query
  /// that sees no key gives zeros.
  at::Tensor mask;
  /// Optional int64 offsets for packed rows, like FlashAttention's cu_seqlens. The operands then have one
  /// row, in which row r of the batch begins at token starts[r] and ends where the next begins.
  at::Tensor starts;
  /// With `starts`, a bound on the length of a row.
  std::int64_t length = 0;
};

/// `output` has the query's shape.
void attention_forward(const AttentionOperands& operands, const AttentionRules& rules,
                       const at::Tensor& output);

/// Overwrites `gradients`, which have their operands' shapes.
void attention_backward(const AttentionOperands& operands, const AttentionRules& rules,
                        const at::Tensor& of_output, const AttentionOperands& gradients);

/// What each thread allocates in the backward pass.
std::int64_t attention_workspace_bytes(std::int64_t length, std::int64_t head_width, bool relative);

}  // namespace shardrun::ops
