#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "kernels/cpu/matmul_words.h"
#include "kernels/cpu/vectors.h"
#include "kernels/matmul.h"

namespace shardrun::kernels::cpu {

/// A blocked matmul that turns its operands into Words as it packs them, and sums in fp32 up to the
/// result. See Note [One instruction set per object].
///
/// A tile of the result stays in registers, a panel of the left operand in the first-level cache, and a
/// block of the right one in the second. Packed operands are padded with zeros to whole tiles.
template <typename Isa, typename Words = WideWords<Isa>>
class MatmulLoops {
 public:
  static void multiply(Matmul pass, float* scratch) {
    for (std::int64_t row = 0; row < pass.rows; row += Matmul::kRowSpan) {
      for (std::int64_t column = 0; column < pass.columns; column += Matmul::kColumnSpan) {
        multiply_span(pass, {row, least(pass.rows, row + Matmul::kRowSpan)},
                      {column, least(pass.columns, column + Matmul::kColumnSpan)}, scratch);
      }
    }
  }

 private:
  using V = Vectors<Isa>;
  using Floats = typename V::Floats;
  static constexpr int kLanes = V::kLanes;
  /// Two vectors across, and as many rows as the registers hold.
  static constexpr int kWidth = 2 * kLanes;
  static constexpr int kHeight = kLanes == 16 ? 12 : 6;
  static constexpr int kTile = kHeight * kWidth;
  static constexpr int kDepths = Words::kDepths;
  /// In words.
  static constexpr std::int64_t kDepth = Matmul::kDepthBlock;
  /// A cache line more than the depth, so that a panel's rows fall in different cache sets.
  static constexpr std::int64_t kPitch = kDepth + 16;

  static std::int64_t least(std::int64_t a, std::int64_t b) { return a < b ? a : b; }
  static std::int64_t length(Range range) { return range.end - range.begin; }
  static std::int64_t words(std::int64_t depth) { return (depth + kDepths - 1) / kDepths; }

  /// Calls visit(first, count) for the depths of each vector of words.
  template <typename Visit>
  static void for_each_along(std::int64_t depth, Visit visit) {
    constexpr int kStep = kLanes * kDepths;
    std::int64_t k = 0;
    for (; k + kStep <= depth; k += kStep) visit(k, kStep);
    if (k < depth) visit(k, static_cast<int>(depth - k));
  }

  static void multiply_span(const Matmul& pass, Range rows, Range columns, float* scratch) {
    const std::int64_t panels = (length(rows) + kHeight - 1) / kHeight;
    const bool by_rows = pass.left.column_stride == 1;
    const std::int64_t deepest = least(words(pass.depth), kDepth);
    const std::int64_t pitch = by_rows ? kPitch : deepest + kPitch - kDepth;
    float* const right = scratch;
    float* const left = right + deepest * Matmul::kColumnBlock;
    float* const sums = left + panels * kHeight * pitch;

    for (std::int64_t k = 0; k == 0 || k < pass.depth; k += kDepth * kDepths) {
      const Range depth{k, least(pass.depth, k + kDepth * kDepths)};
      const bool last = depth.end == pass.depth;
      pack_left(pass.left, rows, depth, left, pitch);
      float* tiles = sums;
      for (std::int64_t column = columns.begin; column < columns.end; column += Matmul::kColumnBlock) {
        const Range block{column, least(columns.end, column + Matmul::kColumnBlock)};
        const std::int64_t count = (length(block) + kWidth - 1) / kWidth;
        pack_right(pass.right, depth, block, right);
        for (std::int64_t panel = 0; panel < panels; ++panel) {
          const std::int64_t row = rows.begin + panel * kHeight;
          const Range band{row, least(rows.end, row + kHeight)};
          alignas(64) float finished[kHeight * Matmul::kColumnBlock];
          const Strip strip{.left = left + panel * kHeight * pitch,
                            .panel = kHeight * pitch,
                            .right = right,
                            .depth = words(length(depth)),
                            .tiles = count,
                            .before = k == 0 ? nullptr : tiles,
                            .after = last ? finished : tiles};
          if (last) prefetch_result(pass, band, block);
          by_rows ? multiply_strip<kPitch, 1>(strip, length(band))
                  : multiply_strip<1, kHeight>(strip, length(band));
          if (last) finish(pass, finished, band, block);
          if (pass.depth > kDepth * kDepths) tiles += count * kTile;
        }
      }
    }
  }

  /// One panel of the left operand times a block of the right: a row of tiles, each contiguous.
  struct Strip {
    const float* left;
    /// The distance from `left` to the next panel.
    std::int64_t panel;
    const float* right;
    /// In words.
    std::int64_t depth;
    std::int64_t tiles;
    /// The sums over the earlier depths, or null.
    const float* before;
    float* after;
  };

  template <int kRowStep, int kDepthStep>
  static void multiply_strip(const Strip& strip, std::int64_t rows) {
    if (rows <= kHeight / 3) return multiply_tiles<kHeight / 3, kRowStep, kDepthStep>(strip);
    if (rows <= 2 * kHeight / 3) return multiply_tiles<2 * kHeight / 3, kRowStep, kDepthStep>(strip);
    multiply_tiles<kHeight, kRowStep, kDepthStep>(strip);
  }

  template <int kRows, int kRowStep, int kDepthStep>
  [[gnu::noinline, gnu::flatten]] static void multiply_tiles(Strip strip) {
    const float* right = strip.right;
    for (std::int64_t tile = 0; tile < strip.tiles; ++tile) {
      const float* before = strip.before == nullptr ? nullptr : strip.before + tile * kTile;
      for (int line = 0; before != nullptr && line < kTile; line += 16) __builtin_prefetch(before + line);
      // The next panel comes from the third-level cache.
      for (std::int64_t line = tile * 128; line < least(strip.panel, (tile + 1) * 128); line += 16) {
        __builtin_prefetch(strip.left + strip.panel + line, 0, 2);
      }
      Floats sums[kRows][2] = {};
      const float* left = strip.left;
#pragma GCC unroll 4
      for (std::int64_t k = 0; k < strip.depth; ++k, left += kDepthStep, right += kWidth) {
        const Floats low = V::load(right, kLanes);
        const Floats high = V::load(right + kLanes, kLanes);
#pragma GCC unroll 12
        for (int row = 0; row < kRows; ++row) {
          sums[row][0] = Words::multiply_add(left + row * kRowStep, low, sums[row][0]);
          sums[row][1] = Words::multiply_add(left + row * kRowStep, high, sums[row][1]);
        }
      }
#pragma GCC unroll 24
      for (int i = 0; i < 2 * kRows; ++i) {
        const Floats sum = sums[i / 2][i % 2];
        V::store(before == nullptr ? sum : sum + V::load(before + i * kLanes, kLanes),
                 strip.after + tile * kTile + i * kLanes, kLanes);
      }
    }
  }

  static void prefetch_result(const Matmul& pass, Range rows, Range columns) {
    const std::int64_t size = pass.result_type == Type::kFp32 ? 4 : 2;
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      const char* first =
          static_cast<const char*>(pass.result) + (row * pass.result_stride + columns.begin) * size;
      for (std::int64_t byte = 0; byte < length(columns) * size; byte += 64)
        __builtin_prefetch(first + byte, 1, 2);
    }
  }

  [[gnu::noinline, gnu::flatten]] static void finish(Matmul pass, float* tiles, Range rows, Range columns) {
    const auto for_each_vector = [&](auto visit) {
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        float* const first = tiles + (row - rows.begin) * kWidth;
        V::for_each({0, length(columns)}, [&](std::uint64_t i, int count) {
          visit(first + i / kWidth * kTile + i % kWidth, row, columns.begin + i, count);
        });
      }
    };
    const bool adds = pass.addend.data != nullptr;
    if (adds) {
      with_type(pass.addend.type, [&]<typename T>(T) {
        for_each_vector([&](float* sums, std::int64_t row, std::int64_t column, int count) {
          const T* addend = static_cast<const T*>(pass.addend.data) + row * pass.addend.row_stride + column;
          V::store(V::load(sums, kLanes) * pass.scale + V::load(addend, count), sums, kLanes);
        });
      });
    }
    const float scale = adds ? 1 : pass.scale;
    with_type(pass.result_type, [&]<typename T>(T) {
      for_each_vector([&](const float* sums, std::int64_t row, std::int64_t column, int count) {
        V::store(V::load(sums, kLanes) * scale,
                 static_cast<T*>(pass.result) + row * pass.result_stride + column, count);
      });
    });
  }

  /// A panel keeps the operand's orientation, so that packing it needs no shuffles.
  [[gnu::noinline, gnu::flatten]] static void pack_left(Matrix matrix, Range rows, Range depth, float* to,
                                                        std::int64_t pitch) {
    Words::with_element(matrix.type, [&]<typename T>(T) {
      const T* const from = static_cast<const T*>(matrix.data) + rows.begin * matrix.row_stride +
                            depth.begin * matrix.column_stride;
      matrix.column_stride == 1
          ? pack_left_rows(from, matrix.row_stride, length(rows), length(depth), to)
          : pack_left_columns(from, matrix.column_stride, length(rows), length(depth), to, pitch);
    });
  }

  template <typename T>
  static void pack_left_rows(const T* from, std::int64_t stride, std::int64_t rows, std::int64_t depth,
                             float* to) {
    for (std::int64_t row = 0; row < rows; ++row, from += stride, to += kPitch) {
      for_each_along(depth, [&](std::int64_t k, int count) {
        if (k % (64 / sizeof(T)) == 0) __builtin_prefetch(from + 2 * stride + k);
        V::store(Words::along(from + k, count), to + k / kDepths, kLanes);
      });
    }
    for (; rows % kHeight != 0; ++rows, to += kPitch) std::memset(to, 0, words(depth) * sizeof(float));
  }

  /// Each store runs over into the place of the next depth, which then overwrites it.
  template <typename T>
  static void pack_left_columns(const T* from, std::int64_t stride, std::int64_t rows, std::int64_t depth,
                                float* to, std::int64_t pitch) {
    constexpr std::int64_t kTogether = 16;
    for (std::int64_t first = 0; first < depth; first += kTogether) {
      const std::int64_t end = least(depth, first + kTogether);
      for (std::int64_t row = 0; row < rows; row += kHeight) {
        const auto copy = [&](int offset, int count) {
          for (std::int64_t k = first; k < end; k += kDepths) {
            V::store(Words::across(from + k * stride + row + offset, count, stride, end - k),
                     to + row * pitch + k / kDepths * kHeight + offset, kLanes);
          }
        };
        // Where a vector is narrower than a panel, the second overlaps the first.
        for (const int offset : {0, kHeight - kLanes}) {
          const std::int64_t left = rows - row - offset;
          if (offset >= 0)
            left >= kLanes ? copy(offset, kLanes) : copy(offset, left < 0 ? 0 : static_cast<int>(left));
        }
      }
    }
  }

  /// Packs the right operand into panels as wide as a tile, each laid out depth after depth.
  [[gnu::noinline, gnu::flatten]] static void pack_right(Matrix matrix, Range depth, Range columns,
                                                         float* to) {
    const std::int64_t panel = words(length(depth)) * kWidth;
    if (length(columns) % kWidth != 0) {
      std::memset(to + length(columns) / kWidth * panel, 0, panel * sizeof(float));
    }
    const auto place = [&](std::uint64_t k, std::uint64_t column) {
      return to + column / kWidth * panel + k / kDepths * kWidth + column % kWidth;
    };
    Words::with_element(matrix.type, [&]<typename T>(T) {
      const T* const from = static_cast<const T*>(matrix.data) + depth.begin * matrix.row_stride +
                            columns.begin * matrix.column_stride;
      if (matrix.column_stride == 1) {
        pack_right_rows(from, matrix.row_stride, length(depth), length(columns), place);
      } else {
        pack_right_columns(from, matrix.column_stride, length(depth), length(columns), place);
      }
    });
  }

  template <typename T, typename Place>
  static void pack_right_rows(const T* from, std::int64_t stride, std::int64_t depth, std::int64_t columns,
                              Place place) {
    // Panels are a multiple of the cache's size apart, so each gets several depths at a visit.
    constexpr std::int64_t kTogether = 8;
    for (std::int64_t first = 0; first < depth; first += kTogether) {
      const std::int64_t end = least(depth, first + kTogether);
      V::for_each({0, columns}, [&](std::int64_t column, int count) {
        const bool new_line = column % (64 / sizeof(T)) == 0;
        for (std::int64_t k = first; k < end; k += kDepths) {
          for (int i = 0; new_line && i < kDepths; ++i) {
            __builtin_prefetch(from + (k + i + kTogether) * stride + column, 0, 2);
          }
          V::store(Words::across(from + k * stride + column, count, stride, end - k), place(k, column),
                   kLanes);
        }
      });
    }
  }

  template <typename T, typename Place>
  static void pack_right_columns(const T* from, std::int64_t stride, std::int64_t depth, std::int64_t columns,
                                 Place place) {
    V::for_each({0, columns}, [&](std::int64_t column, int width) {
      for_each_along(depth, [&](std::int64_t k, int count) {
        const bool new_line = k % (64 / sizeof(T)) == 0;
        Floats square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          if (new_line) __builtin_prefetch(from + (column + kLanes + i) * stride + k, 0, 2);
          square[i] = i < width ? Words::along(from + (column + i) * stride + k, count) : Floats{};
        }
        transpose(square, std::make_integer_sequence<int, kLanes>());
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          if (i * kDepths < count) V::store(square[i], place(k + i * kDepths, column), kLanes);
        }
      });
    });
  }

  /// The source of a lane when two vectors are interleaved within each group of four lanes.
  static consteval int interleaved(int lane, int half) {
    return lane / 4 * 4 + half * 2 + lane % 4 / 2 + lane % 2 * kLanes;
  }
  /// The source of a lane when whole groups of four lanes are interleaved.
  static consteval int grouped(int lane, int half) {
    return half * kLanes / 2 + lane / 8 * 4 + lane % 4 + lane / 4 % 2 * kLanes;
  }

  /// Transposes each 4 x 4 square, which takes only cheap shuffles, and then swaps the squares.
  template <int... kLane>
  static void transpose(Floats (&rows)[kLanes], std::integer_sequence<int, kLane...> /*lanes*/) {
    constexpr int kGroups = kLanes / 4;
    Floats next[kLanes];
#pragma GCC unroll 2
    for (int round = 0; round < 2; ++round) {
#pragma GCC unroll 8
      for (int pair = 0; pair < kLanes / 2; ++pair) {
        const int first = pair / 2 * 4 + pair % 2;
        next[2 * pair] = __builtin_shufflevector(rows[first], rows[first + 2], interleaved(kLane, 0)...);
        next[2 * pair + 1] = __builtin_shufflevector(rows[first], rows[first + 2], interleaved(kLane, 1)...);
      }
      ((rows[kLane] = next[kLane]), ...);
    }
#pragma GCC unroll 2
    for (int reach = 1; reach < kGroups; reach *= 2) {
#pragma GCC unroll 8
      for (int i = 0; i < kLanes / 2; ++i) {
        const int first = i / 4 * 8 + i % 4;
        next[first] = __builtin_shufflevector(rows[i], rows[i + kLanes / 2], grouped(kLane, 0)...);
        next[first + 4] = __builtin_shufflevector(rows[i], rows[i + kLanes / 2], grouped(kLane, 1)...);
      }
      ((rows[kLane] = next[kLane]), ...);
    }
  }
};

}  // namespace shardrun::kernels::cpu
