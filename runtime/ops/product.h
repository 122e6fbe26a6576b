#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

// Matrix products, outside autograd. All sum in fp32.

namespace shardrun::ops {

/// Whether our kernel multiplies this type on this device, and not LibTorch's libraries. It does on a CPU
/// that multiplies a 16-bit type no faster than fp32, and for fp32 and bf16 on AMD's. SHARDRUN_CPU_PRODUCTS
/// (own or library) overrides.
bool has_own_product(c10::Device device, c10::ScalarType dtype);

/// The most host memory that one product takes while it runs.
std::int64_t product_scratch_bytes(c10::Device device, c10::ScalarType dtype, std::int64_t rows,
                                   std::int64_t columns, std::int64_t depth);

/// What a product takes beyond that if its result is fp32 and its operands are not.
std::int64_t fp32_result_bytes(c10::Device device, c10::ScalarType dtype, std::int64_t rows,
                               std::int64_t columns);

struct Transposed {
  bool left = false;
  bool right = false;
};

/// result = left x right + addend, for a result with contiguous rows. The addend is a bias, the result itself
/// or undefined. The operands share a type, which the result has too, unless it is fp32. It is one operator,
/// so that a paged operand is gathered once.
void product(const at::Tensor& left, const at::Tensor& right, Transposed transposed, const at::Tensor& addend,
             const at::Tensor& result);

/// result = scale x left x right + addend with our kernel, for matrices or batches of them, bypassing the
/// dispatcher. The addend is undefined or broadcasts to the result. Types may all differ.
void cpu_product(const at::Tensor& left, const at::Tensor& right, float scale, const at::Tensor& addend,
                 const at::Tensor& result);

}  // namespace shardrun::ops
