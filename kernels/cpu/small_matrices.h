#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/cpu/vectors.h"

namespace shardrun::kernels::cpu {

/// fp32 matrices that fit in a cache, whose rows have room for a whole number of vectors.
template <typename Isa>
class SmallMatrices {
 public:
  struct Matrix {
    float* data;
    std::int64_t stride;

    float* operator[](std::int64_t row) const { return data + row * stride; }
    Matrix from(std::int64_t row, std::int64_t column = 0) const { return {(*this)[row] + column, stride}; }
  };

  /// A matmul's left factor is read an element at a time, so it may have any strides.
  struct Left {
    const float* data;
    std::int64_t row_stride;
    std::int64_t column_stride;
  };

  static Left plain(Matrix matrix) { return {matrix.data, matrix.stride, 1}; }
  static Left transposed(Matrix matrix) { return {matrix.data, 1, matrix.stride}; }

  /// [rows, depth] x [depth, columns].
  struct Shape {
    std::int64_t rows;
    std::int64_t depth;
    std::int64_t columns;
  };

  /// Both write whole vectors, so they also compute the columns past the end, from whatever `right` holds
  /// there.
  static void multiply(Left left, Matrix right, Matrix result, Shape shape) {
    panels<kTileVectors>({left, right, result, shape, false}, 0);
  }
  static void multiply_onto(Left left, Matrix right, Matrix result, Shape shape) {
    panels<kTileVectors>({left, right, result, shape, true}, 0);
  }

  /// Transposes in 4 x 4 squares, so it rounds both sizes up to a multiple of four.
  static void transpose(Matrix from, Matrix to, std::int64_t rows, std::int64_t columns) {
    using Four = typename V::Four;
    for (std::int64_t row = 0; row < rows; row += 4) {
      for (std::int64_t column = 0; column < columns; column += 4) {
        Four x[4];
        for (int i = 0; i < 4; ++i) std::memcpy(&x[i], from[row + i] + column, sizeof(Four));
        const Four low[] = {__builtin_shufflevector(x[0], x[1], 0, 4, 1, 5),
                            __builtin_shufflevector(x[2], x[3], 0, 4, 1, 5)};
        const Four high[] = {__builtin_shufflevector(x[0], x[1], 2, 6, 3, 7),
                             __builtin_shufflevector(x[2], x[3], 2, 6, 3, 7)};
        x[0] = __builtin_shufflevector(low[0], low[1], 0, 1, 4, 5);
        x[1] = __builtin_shufflevector(low[0], low[1], 2, 3, 6, 7);
        x[2] = __builtin_shufflevector(high[0], high[1], 0, 1, 4, 5);
        x[3] = __builtin_shufflevector(high[0], high[1], 2, 3, 6, 7);
        for (int i = 0; i < 4; ++i) std::memcpy(to[column + i] + row, &x[i], sizeof(Four));
      }
    }
  }

  static void clear(Matrix matrix, std::int64_t rows) {
    std::memset(matrix.data, 0, rows * matrix.stride * sizeof(float));
  }

 private:
  using V = Vectors<Isa>;
  using Floats = typename V::Floats;
  static constexpr int kLanes = V::kLanes;

  /// A tile's sums take 24 of AVX-512's 32 registers, and 12 of the others' 16.
  static constexpr int kTileRows = 6;
  static constexpr int kTileVectors = kLanes == 16 ? 4 : 2;

  struct Matmul {
    Left left;
    Matrix right;
    Matrix result;
    Shape shape;
    bool onto_content;
  };

  template <int kVectors>
  static void panels(const Matmul& matmul, std::int64_t column) {
    for (; column + (kVectors - 1) * kLanes < matmul.shape.columns; column += kVectors * kLanes) {
      tiles<kTileRows, kVectors>(matmul, 0, column);
    }
    if constexpr (kVectors > 1) panels<kVectors / 2>(matmul, column);
  }

  template <int kRows, int kVectors>
  static void tiles(const Matmul& matmul, std::int64_t row, std::int64_t column) {
    for (; row + kRows <= matmul.shape.rows; row += kRows) tile<kRows, kVectors>(matmul, row, column);
    if constexpr (kRows > 1) tiles<kRows == kTileRows ? 4 : kRows / 2, kVectors>(matmul, row, column);
  }

  template <int kRows, int kVectors>
  [[gnu::noinline]] static void tile(const Matmul& matmul, std::int64_t row, std::int64_t column) {
    const Left left = matmul.left;
    const Matrix result = matmul.result.from(row, column);
    const float* factors = left.data + row * left.row_stride;
    const float* right = matmul.right.data + column;
    Floats sums[kRows][kVectors] = {};
    for (std::int64_t step = matmul.shape.depth; step > 0; --step) {
      Floats terms[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) terms[v] = V::load(right + v * kLanes, kLanes);
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r) {
        const Floats factor = V::broadcast(factors[r * left.row_stride]);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[r][v] = V::multiply_add(factor, terms[v], sums[r][v]);
      }
      factors += left.column_stride;
      right += matmul.right.stride;
    }
    const bool onto_content = matmul.onto_content;
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        float* to = result[r] + v * kLanes;
        V::store(onto_content ? sums[r][v] + V::load(to, kLanes) : sums[r][v], to, kLanes);
      }
    }
  }
};

}  // namespace shardrun::kernels::cpu
