#include "runtime/zero/state/changes.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

namespace shardrun::zero {
namespace {

constexpr std::int64_t kKinds = 3;

/// Returns the root's `values` in fp32. Collectives has no broadcast, so the other ranks add zeros to them.
at::Tensor broadcast(const at::Tensor& values, std::int64_t numel, int root, comm::Collectives& collectives,
                     c10::Device device) {
  return sum_over_ranks(collectives.rank() == root ? values : at::Tensor(), numel, collectives, device);
}

}  // namespace

at::Tensor sum_over_ranks(const at::Tensor& values, std::int64_t numel, comm::Collectives& collectives,
                          c10::Device device) {
  const std::int64_t share = numel / collectives.world_size() + 1;
  const at::Tensor full =
      at::zeros({share * collectives.world_size()}, at::TensorOptions(at::kFloat).device(device));
  if (values.defined()) full.narrow(0, 0, numel).copy_(values);
  const at::Tensor shard = full.narrow(0, share * collectives.rank(), share);
  const auto summing = collectives.reduce_scatter(full, shard, ops::Onto::kZeros, {});
  collectives.all_gather(shard, full)->wait();
  return full.narrow(0, 0, numel);
}

void Change::apply(std::int64_t begin, const at::Tensor& target) const {
  const at::Tensor part = values.narrow(0, begin, target.numel());
  if (!mask.defined()) {
    target.copy_(part);
    return;
  }
  const at::Tensor chosen = mask.narrow(0, begin, target.numel()).to(target.device());
  target.copy_(at::where(chosen, part.to(target.options()), target));
}

Change difference(const at::Tensor& before, const at::Tensor& after) {
  const at::ScalarType bits = after.element_size() == 2 ? at::kShort : at::kInt;
  return {.values = after,
          .mask = before.view(bits).ne(after.view(bits)),
          .kind = bits == at::kShort ? Change::Kind::kRounded : Change::Kind::kComputed};
}

std::int64_t digest(const at::Tensor& tensor) {
  const at::Tensor host = tensor.cpu();
  const std::string_view bytes(static_cast<const char*>(host.const_data_ptr()), host.nbytes());
  return static_cast<std::int64_t>(std::hash<std::string_view>()(bytes) >> 2 | 1);
}

void merge(const Change& mine, std::int64_t numel, comm::Collectives& collectives, c10::Device device,
           const std::function<void(const Change&)>& apply) {
  std::vector<std::int64_t> digests(collectives.world_size());
  if (mine.values.defined() && mine.mask.any().item<bool>()) {
    const std::int64_t content = (digest(mine.values) + digest(mine.mask)) / (2 * kKinds) + 1;
    digests[collectives.rank()] = content * kKinds + static_cast<std::int64_t>(mine.kind);
  }
  collectives.all_reduce(std::span(digests), comm::Reduction::kSum);
  if (std::ranges::count(digests, digests[0]) == std::ssize(digests)) {
    if (digests[0] != 0) apply(mine);
    return;
  }
  for (int rank = collectives.world_size() - 1; rank >= 0; --rank) {
    if (digests[rank] == 0 || std::ranges::find(digests, digests[rank]) != digests.begin() + rank) continue;
    apply({.values = broadcast(mine.values, numel, rank, collectives, device),
           .mask = broadcast(mine.mask, numel, rank, collectives, device).ne(0),
           .kind = static_cast<Change::Kind>(digests[rank] % kKinds)});
  }
}

at::Tensor values_of_rank_zero(const at::Tensor& mine, comm::Collectives& collectives, c10::Device device) {
  if (collectives.world_size() == 1) return mine;
  const std::int64_t own = digest(mine);
  std::array bounds{own, -own};
  collectives.all_reduce(std::span(bounds), comm::Reduction::kMax);
  return bounds[0] == -bounds[1] ? mine : broadcast(mine, mine.numel(), 0, collectives, device);
}

}  // namespace shardrun::zero
