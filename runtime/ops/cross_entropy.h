#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

namespace shardrun::ops {

inline constexpr std::int64_t kIgnoredLabel = -100;

/// The fp32 sum of the rows' losses, for logits [rows, classes] and int64 labels [rows], computed in
/// fp32. Differentiable once: the backward pass overwrites `logits` with their gradient, unless they are
/// a leaf or a view of one. Rows labelled kIgnoredLabel are not read, and their gradient is zero. Any
/// other label outside the classes is an InputError on a CPU, and stops the kernel on a GPU.
at::Tensor cross_entropy_sum(const at::Tensor& logits, const at::Tensor& labels);

struct CrossEntropyForward {
  at::Tensor loss;
  /// fp32 [rows, 2], for the backward pass.
  at::Tensor normalizers;
};

/// The two halves of cross_entropy_sum, outside autograd. Each row of `logits` is contiguous, but rows
/// may be apart, as in a padded vocabulary.
CrossEntropyForward cross_entropy_forward(const at::Tensor& logits, const at::Tensor& labels);

/// Overwrites `logits` with their gradient times `upstream` (one fp32 on their device), rounded once.
void cross_entropy_backward(const at::Tensor& logits, const at::Tensor& labels, const at::Tensor& normalizers,
                            const at::Tensor& upstream);

}  // namespace shardrun::ops
