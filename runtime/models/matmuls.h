#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/ops/matmul.h"

// Matmuls that autograd does not see. Each sums in fp32, gives a result of its operands' type, and hands
// its operands to exactly one operator; see Note [Parameters are paged]. `bias` may be undefined.

namespace shardrun::models {

/// The type in which LibTorch should multiply matrices of `dtype`: fp32 on a CPU with no instructions for the
/// 16-bit type, where it would fall back to scalar loops.
c10::ScalarType matmul_type(c10::Device device, c10::ScalarType dtype);

/// left x right + bias, in `result` if that is defined.
at::Tensor times(const at::Tensor& left, const at::Tensor& right, ops::Transposed transposed,
                 const at::Tensor& bias = {}, at::Tensor result = {});

/// input x weight' + bias. The result's rows may be apart; see Note [Aligned rows].
at::Tensor logits_of(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias);

}  // namespace shardrun::models
