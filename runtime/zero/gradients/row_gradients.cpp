#include "runtime/zero/gradients/row_gradients.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "runtime/ops/upload.h"
#include "runtime/zero/state/row_selection.h"

namespace shardrun::zero {

RowGradients::RowGradients(Context& context, offload::StateArray& sums)
    : context_(context), sums_(sums), written_(context.layout.units().size(), std::vector<std::int64_t>()) {}

void RowGradients::add(int unit, std::vector<std::int64_t> rows, at::Tensor values) {
  waiting_[unit].push_back({std::move(rows), std::move(values)});
}

std::optional<int> RowGradients::waiting() const {
  return waiting_.empty() ? std::nullopt : std::optional(waiting_.begin()->first);
}

void RowGradients::reduce(int unit, ops::Onto onto, const at::Tensor& squares) {
  const std::vector<Rows> mine = std::move(waiting_[unit]);
  waiting_.erase(unit);
  std::vector<std::int64_t> named;
  for (const Rows& rows : mine) named.insert(named.end(), rows.indices.begin(), rows.indices.end());
  const RowSelection selection(context_, unit, named);

  const at::Tensor message =
      at::zeros({context_.shard.count * selection.slice_numel()}, context_.options(at::kFloat));
  for (const Rows& rows : mine) {
    selection.as_cells(message).index_add_(0, ops::upload(selection.places(rows.indices), context_.device),
                                           selection.as_cells(rows.values.to(at::kFloat)));
  }
  const at::Tensor slice = at::empty({selection.slice_numel()}, message.options());
  context_.collectives.reduce_scatter(message, slice, ops::Onto::kZeros, {})->wait();

  const c10::Device device = sums_.device();
  const offload::Range range = context_.shard_range(unit);
  std::optional<std::vector<std::int64_t>>& written = written_[unit];
  const at::Tensor shard = context_.staging.fetch(sums_, range, device);
  const at::Tensor cells = selection.as_cells(shard);
  if (onto == ops::Onto::kZeros) {
    written ? cells.index_fill_(0, ops::upload(*written, device), 0) : cells.zero_();
    written.emplace();
  }
  cells.index_add_(0, ops::upload(selection.owned(), device),
                   selection.as_cells(slice).narrow(0, 0, std::ssize(selection.owned())).to(device));

  at::Tensor nonzero = shard;
  if (written) {
    std::vector<std::int64_t> both;
    std::ranges::set_union(*written, selection.owned(), std::back_inserter(both));
    nonzero = cells.index_select(0, ops::upload(both, device)).view(-1);
    written = std::move(both);
  }
  const at::Tensor total = at::zeros({1}, shard.options().dtype(at::kDouble));
  ops::accumulate({}, nonzero, ops::Onto::kContent, total);
  squares.copy_(total);
  context_.staging.put_back(sums_, range, shard);
}

}  // namespace shardrun::zero
