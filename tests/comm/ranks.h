#pragma once

#include <functional>
#include <future>
#include <vector>

#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>
#include <gtest/gtest.h>

#include "runtime/comm/connect.h"
#include "runtime/comm/memory_store.h"

namespace shardrun::test {

using RankBody = std::function<void(comm::Collectives&)>;

/// Runs `body` on a thread for each rank, and throws the lowest rank's exception.
inline void on_threads(int world_size, const std::function<void(KeyValueStore&, int rank)>& body) {
  comm::MemoryStore store;
  std::vector<std::future<void>> ranks(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    ranks[rank] = std::async(std::launch::async, [&, rank] { body(store, rank); });
  }
  for (std::future<void>& rank : ranks) rank.get();
}

/// Differs by rank and position, and has so many digits that the order of a sum shows in its bits.
inline at::Tensor values_of(int rank, std::int64_t numel) {
  return at::arange(numel, at::kFloat)
      .remainder_(1009 + 2 * rank)
      .mul_(0.37 / (1 + 6 * rank))
      .sub_(rank + 0.1);
}

inline void check_all_gather(comm::Collectives& group, c10::Device device, std::int64_t numel,
                             at::ScalarType shard_type, at::ScalarType full_type, bool in_place) {
  const at::Tensor full =
      at::zeros({numel * group.world_size()}, at::TensorOptions(full_type).device(device));
  at::Tensor shard = values_of(group.rank(), numel).to(device, shard_type);
  if (in_place) shard = full.narrow(0, group.rank() * numel, numel).copy_(shard);

  group.all_gather(shard, full)->wait();

  for (int rank = 0; rank < group.world_size(); ++rank) {
    EXPECT_TRUE(full.narrow(0, rank * numel, numel).cpu().equal(values_of(rank, numel).to(full_type)))
        << "slice " << rank << " of " << numel << " x " << full_type << " on rank " << group.rank();
  }
}

struct SumCase {
  std::int64_t numel = 0;
  at::ScalarType dtype = at::kFloat;
  ops::Onto onto = ops::Onto::kZeros;
  bool in_place = false;
  /// The length of a rank's `full`, if it is not whole.
  std::function<std::int64_t(int rank)> length;
  /// Whether the transport adds in rank order, and so gives the reference's bits.
  bool in_order = true;
};

inline void check_reduce_scatter(comm::Collectives& group, c10::Device device, const SumCase& sum) {
  const std::int64_t whole = sum.numel * group.world_size();
  const auto length = [&](int rank) { return sum.length ? sum.length(rank) : whole; };
  const at::Tensor before = values_of(7, sum.numel);
  const at::Tensor expected = sum.onto == ops::Onto::kContent ? before.clone() : at::zeros({sum.numel});
  for (int rank = 0; rank < group.world_size(); ++rank) {
    const at::Tensor padded = values_of(rank, whole).to(sum.dtype).to(at::kFloat);
    padded.slice(0, length(rank)).zero_();
    expected.add_(padded.narrow(0, group.rank() * sum.numel, sum.numel));
  }

  const at::Tensor buffer = values_of(group.rank(), whole).to(device, sum.dtype);
  const at::Tensor shard =
      sum.in_place ? buffer.narrow(0, group.rank() * sum.numel, sum.numel) : before.to(device);
  const at::Tensor squares = at::zeros({1}, at::TensorOptions(at::kDouble).device(device)).add_(5);
  group.reduce_scatter(buffer.narrow(0, 0, length(group.rank())), shard, sum.onto, squares)->wait();

  // Out of order, each of a few additions of values under 400 may round differently.
  EXPECT_TRUE(sum.in_order ? shard.cpu().equal(expected) : shard.cpu().allclose(expected, 0, 2e-4))
      << sum.numel << " x " << sum.dtype << " on rank " << group.rank();
  const double expected_squares = 5 + expected.to(at::kDouble).square().sum().item<double>();
  EXPECT_NEAR(squares.item<double>(), expected_squares, 1e-5 * expected_squares);
}

/// The messages have unlike lengths of up to `numel`, and some are empty.
inline void check_all_to_all(comm::Collectives& group, c10::Device device, std::int64_t numel) {
  const auto message = [&](int from, int to) {
    return at::arange(numel * ((from + 2 * to) % 3) / 2, at::kFloat).add(10 * from + to);
  };
  comm::Exchange exchange;
  std::vector<at::Tensor> outgoing;
  std::vector<at::Tensor> incoming;
  for (int peer = 0; peer < group.world_size(); ++peer) {
    exchange.sends.push_back(outgoing.emplace_back(message(group.rank(), peer)).numel());
    exchange.receives.push_back(incoming.emplace_back(message(peer, group.rank())).numel());
  }
  const at::Tensor expected = at::cat(incoming);
  exchange.from = at::cat(outgoing).to(device);
  exchange.to = expected.neg().to(device);
  group.all_to_all(exchange, numel)->wait();
  EXPECT_TRUE(exchange.to.cpu().equal(expected));
}

/// Every form of the tensor collectives, for shards of `numel`.
inline void check_every_form(comm::Collectives& group, c10::Device device, std::int64_t numel,
                             bool in_order = true) {
  check_all_to_all(group, device, numel);
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
    check_all_gather(group, device, numel, at::kFloat, dtype, false);
    check_all_gather(group, device, numel, dtype, dtype, true);
    for (const ops::Onto onto : {ops::Onto::kZeros, ops::Onto::kContent}) {
      check_reduce_scatter(group, device,
                           {.numel = numel, .dtype = dtype, .onto = onto, .in_order = in_order});
    }
  }
  const auto ragged = [&](int rank) {
    return numel * group.world_size() * (rank % 3 == 1 ? 0 : rank + 3) / 7;
  };
  const auto empty = [](int /*rank*/) { return 0; };
  for (SumCase sum : {SumCase{.in_place = true}, SumCase{.in_place = true, .length = ragged},
                      SumCase{.dtype = at::kBFloat16, .onto = ops::Onto::kContent, .length = ragged},
                      SumCase{.length = empty}, SumCase{.onto = ops::Onto::kContent, .length = empty}}) {
    sum.numel = numel;
    sum.in_order = in_order;
    check_reduce_scatter(group, device, sum);
  }
}

/// A bf16 accumulator would stick at 256. All the sums are in flight together.
inline void check_long_sum(comm::Collectives& group, c10::Device device) {
  const at::Tensor ones =
      at::zeros({3 * group.world_size()}, at::TensorOptions(at::kBFloat16).device(device)).add_(1);
  const at::Tensor shard = values_of(0, 3).to(device);
  std::vector<std::unique_ptr<comm::Work>> works(512);
  for (std::size_t i = 0; i < works.size(); ++i) {
    works[i] = group.reduce_scatter(ones, shard, i == 0 ? ops::Onto::kZeros : ops::Onto::kContent, {});
  }
  works.back()->wait();
  EXPECT_TRUE(shard.eq(512 * group.world_size()).all().item<bool>());
}

}  // namespace shardrun::test
