#pragma once

#include <ATen/core/Tensor.h>

/// Passes over flat, contiguous tensors on one device. They bypass the dispatcher and autograd, run on
/// the current stream, and give the same bits for any number of threads.
namespace shardrun::ops {

/// Copies between fp32, bf16 and fp16, rounding to nearest even.
void convert(const at::Tensor& from, const at::Tensor& to);

enum class Onto { kZeros, kContent };

/// sum = (sum or 0) + parts[0] + parts[1] + ..., added in fp32 in that order. `sum` is fp32, and the
/// parts share one type and have its length; with kZeros one of them may be `sum` itself. If
/// `squares` (one double) is defined, the result's sum of squares is added to it, which leaves it
/// non-finite if any element is.
void accumulate(at::TensorList parts, const at::Tensor& sum, Onto onto, const at::Tensor& squares = {});

}  // namespace shardrun::ops
