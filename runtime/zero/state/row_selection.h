#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <ATen/core/Tensor.h>

#include "runtime/zero/state/context.h"

namespace shardrun::zero {

// Note [Embeddings by row]
// A batch uses few rows of a large embedding, so an embedding with a unit to itself is not moved whole. The
// ranks first agree on the rows that any of them uses. One gather, or one reduce-scatter, then carries a
// message that holds only those rows.

/// Lays out that message, which the ranks split evenly as they do a unit. A shard may end inside a row, so
/// the embedding is cut into cells, whose size divides both a row and a shard.
class RowSelection {
 public:
  /// Whether `count` rows of the parameter are few enough to move on their own, and its layout allows that.
  static bool suits(const Context& context, int parameter, std::int64_t count);

  /// Every rank constructs it together. `rows` are this rank's, and may be empty or repeat.
  RowSelection(const Context& context, int unit, std::span<const std::int64_t> rows);

  /// Views a flat tensor as a matrix with a row for each cell.
  at::Tensor as_cells(const at::Tensor& values) const { return values.view({-1, cell_numel_}); }
  /// The size of one rank's slice of the message.
  std::int64_t slice_numel() const { return slice_cells_ * cell_numel_; }
  /// The selected cells of this rank's shard, in order. Its slice starts with them, and the rest is padding.
  const std::vector<std::int64_t>& owned() const { return owned_; }
  /// For each cell of these selected rows, its index in the message.
  std::vector<std::int64_t> places(std::span<const std::int64_t> rows) const;

 private:
  std::int64_t cell_numel_ = 0;
  std::int64_t row_cells_ = 0;
  std::int64_t shard_cells_ = 0;
  std::int64_t slice_cells_ = 0;
  /// The rows that any rank uses, sorted.
  std::vector<std::int64_t> rows_;
  /// By rank: how many selected cells lie in lower ranks' shards.
  std::vector<std::int64_t> before_;
  std::vector<std::int64_t> owned_;
};

}  // namespace shardrun::zero
