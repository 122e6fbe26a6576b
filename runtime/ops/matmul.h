#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

// Matmuls, outside autograd. All sum in fp32.
//
// Note [Aligned rows]: cuBLAS has its fast kernels only for matrices whose rows start at, and are as long as,
// multiples of 16 bytes. The logits of 50,257 words are neither. So on a GPU their rows are spaced out, and a
// matmul that makes or reads such a matrix is done in two parts: an aligned one, and a tail of under 64
// words.

namespace shardrun::ops {

/// Whether our kernel replaces LibTorch's libraries for this type on this device. It does on a CPU that has
/// no fast instructions for a 16-bit type, and on AMD's CPUs. SHARDRUN_CPU_PRODUCTS (own or library)
/// overrides the choice.
bool has_own_matmul(c10::Device device, c10::ScalarType dtype);

/// Throws an InputError if the device is a GPU that cannot multiply this type.
void require_matmuls(c10::Device device, c10::ScalarType dtype);

/// The most host memory that one matmul takes while it runs.
std::int64_t matmul_scratch_bytes(c10::Device device, c10::ScalarType dtype, std::int64_t rows,
                                  std::int64_t columns, std::int64_t depth);

/// The further memory that a matmul takes if its result is fp32 and its operands are not.
std::int64_t fp32_result_bytes(c10::Device device, c10::ScalarType dtype, std::int64_t rows,
                               std::int64_t columns);

/// An empty matrix on the device and of the type of `like`. See Note [Aligned rows].
at::Tensor with_aligned_rows(const at::Tensor& like, std::int64_t rows, std::int64_t columns);

struct Transposed {
  bool left = false;
  bool right = false;
};

/// result = left x right + addend, for a result with contiguous rows. The addend is a bias, the result itself
/// or undefined. The operands share a type, which the result has too, unless it is fp32. It is one operator,
/// so that a paged operand is gathered once.
void matmul(const at::Tensor& left, const at::Tensor& right, Transposed transposed, const at::Tensor& addend,
            const at::Tensor& result);

/// result = scale x left x right + addend with our kernel, for matrices or batches of them, bypassing the
/// dispatcher. The addend is undefined or broadcasts to the result. Types may all differ.
void cpu_matmul(const at::Tensor& left, const at::Tensor& right, float scale, const at::Tensor& addend,
                const at::Tensor& result);

}  // namespace shardrun::ops
