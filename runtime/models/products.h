#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

// Matrix products that autograd does not see. Each sums in fp32, gives a contiguous result of its operands'
// type, and hands `weight` to exactly one operator; see Note [Parameters are paged]. `bias` may be undefined.

namespace shardrun::models {

/// The type in which to multiply matrices of `dtype`: fp32 on a CPU with no instructions for the 16-bit
/// type, where LibTorch would fall back to scalar loops.
c10::ScalarType product_type(c10::Device device, c10::ScalarType dtype);

/// Where the types differ, a weight is widened this many rows at a time, so that no fp32 copy of a
/// vocabulary's matrix, its gradient or its logits ever exists.
std::int64_t widened_rows(std::int64_t columns);

/// input x weight + bias.
at::Tensor times(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias = {});

/// input x weight' + bias.
at::Tensor times_transposed(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias = {});

/// left' x right.
at::Tensor transposed_times(const at::Tensor& left, const at::Tensor& right);

}  // namespace shardrun::models
