#pragma once

#include <cstdint>

#include "kernels/math/dropout.h"
#include "kernels/passes.h"

/// What the CPU's attention is given. A GPU uses LibTorch's.
namespace shardrun::kernels::cpu {

/// [rows, heads, tokens, width], contiguous along the last. Strides are in elements.
struct Heads {
  void* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t token_stride = 0;
};

struct AttentionOperands {
  Heads query;
  Heads key;
  Heads value;
  /// Optional, and shared by all rows: a vector for each distance (query less key) from 1 - keys to keys - 1.
  /// A score gains its key times the position query, and its query times the position key.
  Heads position_query;
  Heads position_key;
};

struct Attention {
  Type type = Type::kFp32;
  std::int64_t rows = 0;
  std::int64_t heads = 0;
  std::int64_t key_heads = 0;
  /// In the longest row.
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::int64_t width = 0;
  /// If not null, row r is the tokens from starts[r] up to starts[r + 1].
  const std::int64_t* starts = nullptr;

  float scale = 1;
  bool causal = false;
  /// Not 0: a causal query sees only this many keys.
  std::int64_t window = 0;
  /// Optional, in fp32: added to the scaled scores. Its tokens are the queries, and its width the keys.
  Heads mask;
  Dropout dropout;

  AttentionOperands operands;
  /// In the backward pass, its gradient.
  Heads output;
  AttentionOperands gradients;

  SHARDRUN_HD bool relative() const {
    return operands.position_query.data != nullptr || operands.position_key.data != nullptr;
  }
};

/// Where one thread keeps one head's matrices, in floats from the start of its workspace.
class AttentionLayout {
 public:
  /// Scores exist for this many queries at a time.
  static constexpr std::int64_t kQueries = 48;
  /// Position queries meet this many keys at a time.
  static constexpr std::int64_t kPanel = 32;
  /// A whole number of vectors in every instruction set.
  static constexpr std::int64_t kLine = 16;

  struct Area {
    std::int64_t offset = 0;
    std::int64_t stride = 0;
  };

  SHARDRUN_HD AttentionLayout(std::int64_t keys, std::int64_t width, bool relative, bool backward) {
    query = add(kQueries, width);
    output = add(kQueries, width);
    scores = add(kQueries, keys);
    key = add(keys, width);
    transposed_key = add(width, keys);
    value = add(keys, width);
    if (relative) {
      position_query = add(2 * keys, width);
      position_key = add(2 * keys, width);
      transposed_position_key = add(width, 2 * keys + kLine);
      by_query = add(kQueries, keys + kQueries + kLine);
      by_key = add(kQueries + kPanel, kPanel);
    }
    if (!backward) return;
    transposed_value = add(width, keys);
    kept_weights = add(kQueries, keys);
    of_scores = add(kQueries, keys);
    of_key = add(keys, width);
    if (relative) {
      of_position_query = add(2 * keys, width);
      of_position_key = add(2 * keys, width);
    }
  }

  std::int64_t numel = 0;
  Area query, output, scores, key, transposed_key, value;
  Area position_query, position_key, transposed_position_key, by_query, by_key;
  Area transposed_value, kept_weights, of_scores, of_key, of_position_query, of_position_key;

 private:
  /// Rows are an odd number of cache lines apart, so that a column spreads over all of the cache's sets.
  SHARDRUN_HD Area add(std::int64_t rows, std::int64_t columns) {
    const Area area = {numel, ((columns + kLine - 1) / kLine | 1) * kLine};
    numel += (rows + kLine - 1) / kLine * kLine * area.stride;
    return area;
  }
};

}  // namespace shardrun::kernels::cpu
