#pragma once

#include <cstdint>

#include "kernels/passes.h"

namespace shardrun::kernels {

/// Strides are in elements, and one of the two is 1.
struct Matrix {
  const void* data = nullptr;
  Type type = Type::kFp32;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 1;
};

/// result = scale x left x right + addend, summed in fp32 and rounded once. An element's bits depend on its
/// own row and column alone, not on the size of the rest.
struct Matmul {
  /// The blocks are sized for the second-level cache, and the spans for the third.
  static constexpr std::int64_t kDepthBlock = 256;
  static constexpr std::int64_t kColumnBlock = 256;
  static constexpr std::int64_t kRowSpan = 1056;
  static constexpr std::int64_t kColumnSpan = 1024;

  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t depth = 0;
  Matrix left;
  Matrix right;
  float scale = 1;
  /// Optional, with contiguous rows. A row stride of 0 makes it a bias. It may be the result itself.
  Matrix addend;
  /// Its rows are contiguous.
  void* result = nullptr;
  Type result_type = Type::kFp32;
  std::int64_t result_stride = 0;

  /// The floats of scratch memory that a CPU needs for it, or for any part of it.
  constexpr std::int64_t scratch_numel() const {
    constexpr std::int64_t kSlack = 32;
    const std::int64_t height = (rows < kRowSpan ? rows : kRowSpan) + kSlack;
    const std::int64_t width = (columns < kColumnSpan ? columns : kColumnSpan) + kSlack;
    const std::int64_t block = depth < kDepthBlock ? depth : kDepthBlock;
    const std::int64_t panels = height * ((left.column_stride == 1 ? kDepthBlock : block) + kSlack);
    return block * kColumnBlock + panels + (depth > kDepthBlock ? height * width : 0);
  }
};

}  // namespace shardrun::kernels
