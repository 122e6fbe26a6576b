#include "runtime/hosted/split_batch.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>
#include <span>

#include "runtime/ops/cross_entropy.h"

namespace shardrun::hosted {
namespace {

using Numbers = std::vector<std::int64_t>;

/// Up to the last real token, since a ready row's own mask may have holes.
std::int64_t row_length(const data::Batch& batch, std::int64_t row) {
  std::int64_t length = batch.length;
  const auto is_padding = [&](std::int64_t cell) {
    return batch.attention_mask[cell] == 0 && batch.labels[cell] == ops::kIgnoredLabel;
  };
  while (length > 1 && is_padding(row * batch.length + length - 1)) --length;
  return length;
}

data::Batch take_rows(const data::Batch& batch, std::span<const std::int64_t> rows, std::int64_t length) {
  data::Batch part{.rows = std::ssize(rows), .length = length};
  for (const auto matrix : {&data::Batch::input_ids, &data::Batch::attention_mask,
                            &data::Batch::token_type_ids, &data::Batch::labels}) {
    if ((batch.*matrix).empty()) continue;
    for (const std::int64_t row : rows) {
      const auto first = (batch.*matrix).begin() + row * batch.length;
      (part.*matrix).insert((part.*matrix).end(), first, first + length);
    }
  }
  part.tokens = std::reduce(part.attention_mask.begin(), part.attention_mask.end());
  for (std::int64_t cell = 0; cell < std::ssize(part.labels); ++cell)
    part.loss_terms += cell % length > 0 && part.labels[cell] != ops::kIgnoredLabel ? 1 : 0;
  return part;
}

}  // namespace

std::vector<data::Batch> split_batch(const data::Batch& batch, std::int64_t overhead,
                                     std::int64_t most_tokens) {
  if (batch.attention_mask.empty()) return {batch};
  Numbers lengths;
  for (std::int64_t row = 0; row < batch.rows; ++row) lengths.push_back(row_length(batch, row));
  Numbers order(batch.rows);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::int64_t row) { return lengths[row]; });

  // The least cost of the rows from each one on, and the end of the group that it then starts.
  Numbers costs(batch.rows + 1);
  Numbers ends(batch.rows);
  for (std::int64_t first = batch.rows - 1; first >= 0; --first) {
    const std::int64_t length = lengths[order[first]];
    const std::int64_t last = std::min(batch.rows, first + std::max<std::int64_t>(most_tokens / length, 1));
    costs[first] = std::numeric_limits<std::int64_t>::max();
    for (std::int64_t end = first + 1; end <= last; ++end) {
      const std::int64_t cost = overhead + (end - first) * length + costs[end];
      if (cost > costs[first]) continue;
      costs[first] = cost;
      ends[first] = end;
    }
  }
  std::vector<data::Batch> groups;
  for (std::int64_t first = 0; first < batch.rows; first = ends[first]) {
    groups.push_back(
        take_rows(batch, std::span(order).subspan(first, ends[first] - first), lengths[order[first]]));
  }
  return groups;
}

}  // namespace shardrun::hosted
