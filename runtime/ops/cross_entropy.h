#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

namespace shardrun::ops {

inline constexpr std::int64_t kIgnoredLabel = -100;

/// The fp32 sum of the rows' losses, for logits [rows, classes] and int64 labels [rows], computed in
/// fp32. Differentiable once: the backward pass overwrites `logits` with their gradient.
at::Tensor cross_entropy_sum(const at::Tensor& logits, const at::Tensor& labels);

}  // namespace shardrun::ops
