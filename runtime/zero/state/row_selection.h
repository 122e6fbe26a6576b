#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <ATen/core/Tensor.h>

#include "runtime/zero/state/context.h"

namespace shardrun::zero {

/// The rows of an embedding that any rank has named, and their places in a message that holds no others. The
/// ranks split the message evenly, as they do a unit, so the usual collectives carry it.
///
/// A shard may end inside a row, so the embedding is taken as a matrix of cells, which divide both.
class RowSelection {
 public:
  /// Whether the parameter is an embedding, with a unit to itself, of which `count` rows are few enough.
  static bool suits(const Context& context, int parameter, std::int64_t count);

  /// Every rank makes it together. `rows` may be empty, or repeat.
  RowSelection(const Context& context, int unit, std::span<const std::int64_t> rows);

  /// Any flat run of whole cells, as a matrix of them.
  at::Tensor as_cells(const at::Tensor& values) const { return values.view({-1, cell_numel_}); }
  /// Of one rank's slice of the message.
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
  /// In order.
  std::vector<std::int64_t> rows_;
  /// By rank: how many selected cells lie in lower ranks' shards.
  std::vector<std::int64_t> before_;
  std::vector<std::int64_t> owned_;
};

}  // namespace shardrun::zero
