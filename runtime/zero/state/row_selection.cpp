#include "runtime/zero/state/row_selection.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace shardrun::zero {
namespace {

/// Below this a cell's index is as large as the cell.
constexpr std::int64_t kLeastCellNumel = 4;

std::int64_t cell_numel(const Context& context, const Unit& unit) {
  return std::gcd(context.parameters[unit.parameters.front()].tensor.size(1), context.shard.numel(unit));
}

std::vector<std::int64_t> union_over_ranks(comm::Collectives& collectives, std::span<const std::int64_t> rows,
                                           std::int64_t row_count) {
  std::vector<std::int64_t> words((row_count + 63) / 64);
  for (const std::int64_t row : rows) words[row / 64] |= std::int64_t{1} << (row % 64);
  collectives.all_reduce(std::span(words), comm::Reduction::kOr);
  std::vector<std::int64_t> all;
  for (std::int64_t word = 0; word < std::ssize(words); ++word) {
    for (auto bits = static_cast<std::uint64_t>(words[word]); bits != 0; bits &= bits - 1) {
      all.push_back(64 * word + std::countr_zero(bits));
    }
  }
  return all;
}

}  // namespace

bool RowSelection::suits(const Context& context, int parameter, std::int64_t count) {
  const at::Tensor& embedding = context.parameters[parameter].tensor;
  const Unit& unit = context.unit(context.layout.unit_of(parameter));
  return embedding.dim() == 2 && !embedding.is_complex() && embedding.numel() > 0 &&
         unit.parameters.size() == 1 && !unit.persistent && cell_numel(context, unit) >= kLeastCellNumel &&
         2 * count * context.shard.count <= embedding.size(0);
}

RowSelection::RowSelection(const Context& context, int unit, std::span<const std::int64_t> rows)
    : before_(context.shard.count) {
  const Unit& extent = context.unit(unit);
  const at::Tensor& embedding = context.parameters[extent.parameters.front()].tensor;
  cell_numel_ = cell_numel(context, extent);
  row_cells_ = embedding.size(1) / cell_numel_;
  shard_cells_ = context.shard.numel(extent) / cell_numel_;
  rows_ = union_over_ranks(context.collectives, rows, embedding.size(0));

  std::vector<std::int64_t> counts(context.shard.count);
  for (const std::int64_t row : rows_) {
    for (std::int64_t cell = row * row_cells_; cell < (row + 1) * row_cells_; ++cell) {
      ++counts[cell / shard_cells_];
      if (cell / shard_cells_ == context.shard.index) owned_.push_back(cell % shard_cells_);
    }
  }
  slice_cells_ = std::ranges::max(counts);
  std::exclusive_scan(counts.begin(), counts.end(), before_.begin(), std::int64_t{0});
}

std::vector<std::int64_t> RowSelection::places(std::span<const std::int64_t> rows) const {
  std::vector<std::int64_t> found;
  found.reserve(rows.size() * row_cells_);
  for (const std::int64_t row : rows) {
    const std::int64_t first = (std::ranges::lower_bound(rows_, row) - rows_.begin()) * row_cells_;
    for (std::int64_t i = 0; i < row_cells_; ++i) {
      const std::int64_t owner = (row * row_cells_ + i) / shard_cells_;
      found.push_back(owner * slice_cells_ + first + i - before_[owner]);
    }
  }
  return found;
}

}  // namespace shardrun::zero
