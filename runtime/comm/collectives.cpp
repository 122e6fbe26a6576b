#include "runtime/comm/collectives.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/base/error.h"
#include "runtime/base/profile.h"

namespace shardrun::comm {
namespace {

Call::Kind kind_of(Reduction reduction) {
  if (reduction == Reduction::kSum) return Call::Kind::kSum;
  if (reduction == Reduction::kOr) return Call::Kind::kOr;
  return reduction == Reduction::kMin ? Call::Kind::kMin : Call::Kind::kMax;
}

/// A NaN on either side is the result.
template <typename T>
T combine(T a, T b, Reduction reduction) {
  if (reduction == Reduction::kSum) return a + b;
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(b)) return b;
  } else if (reduction == Reduction::kOr) {
    return a | b;
  }
  return reduction == Reduction::kMin ? std::min(a, b) : std::max(a, b);
}

bool is_floating(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf;
}

std::string describe(const at::Tensor& tensor) {
  return fmt::format("{} x {}", tensor.numel(), c10::toString(tensor.scalar_type()));
}

}  // namespace

Collectives::Collectives(const GroupOptions& options, Activity& activity, GroupParts parts)
    : rank_(options.rank),
      world_size_(options.world_size),
      device_(options.device),
      activity_(activity),
      parts_(std::move(parts)) {}

std::unique_ptr<Work> Collectives::all_gather(const at::Tensor& shard, const at::Tensor& full) {
  check_layout(shard);
  check_layout(full);
  const bool rounded = shard.scalar_type() == at::kFloat && is_floating(full.scalar_type());
  if (full.numel() != shard.numel() * world_size_ ||
      (shard.scalar_type() != full.scalar_type() && !rounded)) {
    throw Error("all_gather cannot fill {} from {} shards of {}", describe(full), world_size_,
                describe(shard));
  }
  const Call call = next_call(Call::Kind::kAllGather, full.scalar_type(), shard.numel());
  ++activity_.enqueued;
  return parts_.runner->start([&transport = *parts_.transport, call, shard, full] {
    const profile::Span span(profile::Part::kGathers, "all_gather");
    transport.all_gather(call, shard, full);
  });
}

std::unique_ptr<Work> Collectives::reduce_scatter(const at::Tensor& full, const at::Tensor& shard,
                                                  ops::Onto onto, const at::Tensor& squares) {
  check_layout(shard);
  check_layout(full);
  if (full.numel() > shard.numel() * world_size_ || shard.scalar_type() != at::kFloat ||
      !is_floating(full.scalar_type())) {
    throw Error("reduce_scatter cannot sum {} onto {} shards of {}", describe(full), world_size_,
                describe(shard));
  }
  const Call call = next_call(Call::Kind::kReduceScatter, full.scalar_type(), shard.numel());
  const Summation sum{.full = full, .shard = shard, .onto = onto, .squares = squares};
  ++activity_.enqueued;
  return parts_.runner->start([&transport = *parts_.transport, call, sum] {
    const profile::Span span(profile::Part::kReduction, "reduce_scatter");
    transport.reduce_scatter(call, sum);
  });
}

std::unique_ptr<Work> Collectives::all_to_all(const Exchange& exchange, std::int64_t longest) {
  check_layout(exchange.from);
  check_layout(exchange.to);
  const auto divide = [&](const std::vector<std::int64_t>& lengths, const at::Tensor& tensor) {
    return std::ssize(lengths) == world_size_ && std::ranges::max(lengths) <= longest &&
           std::reduce(lengths.begin(), lengths.end()) == tensor.numel();
  };
  if (!divide(exchange.sends, exchange.from) || !divide(exchange.receives, exchange.to) ||
      exchange.from.scalar_type() != exchange.to.scalar_type()) {
    throw Error("all_to_all cannot exchange {} for {} in those messages", describe(exchange.from),
                describe(exchange.to));
  }
  const Call call = next_call(Call::Kind::kAllToAll, exchange.from.scalar_type(), longest);
  ++activity_.enqueued;
  return parts_.runner->start([&transport = *parts_.transport, call, exchange] {
    const profile::Span span(profile::Part::kGathers, "all_to_all");
    transport.all_to_all(call, exchange);
  });
}

void Collectives::all_reduce(std::span<double> values, Reduction reduction) {
  if (reduction == Reduction::kOr) throw Error("all_reduce cannot take the bitwise or of real numbers");
  reduce_on_host(values, reduction);
}

void Collectives::all_reduce(std::span<std::int64_t> values, Reduction reduction) {
  reduce_on_host(values, reduction);
}

void Collectives::drain() {
  parts_.runner->finish();
  reduce_on_host(std::span<std::int64_t>(), Reduction::kSum);
}

void Collectives::check_layout(const at::Tensor& tensor) const {
  if (!tensor.defined() || !tensor.is_contiguous() || tensor.device().type() != device_.type() ||
      (!device_.is_cpu() && device_.has_index() && tensor.device() != device_)) {
    throw Error("collectives need contiguous tensors on {}", device_.str());
  }
}

Call Collectives::next_call(Call::Kind kind, at::ScalarType dtype, std::int64_t numel) {
  Call call{.kind = kind, .dtype = dtype, .numel = numel};
  call.follow(last_call_);
  return last_call_ = call;
}

/// Every rank gets all the values and combines them in rank order, and so gets the same bits.
template <typename T>
void Collectives::reduce_on_host(std::span<T> values, Reduction reduction) {
  const Call call = next_call(kind_of(reduction), c10::CppTypeToScalarType<T>::value, std::ssize(values));
  ++activity_.rounds;
  if (!parts_.rounds) return;
  const WaitTimer timer(activity_);
  const profile::Span span(profile::Part::kPeers, "round");
  Link& link = *parts_.rounds;
  const auto received = [&](int peer) {
    return reinterpret_cast<const T*>(link.inbox(peer, Pattern::kShare));
  };
  do {
    const auto chunk = values.first(std::min(values.size(), link.capacity(Pattern::kShare) / sizeof(T)));
    std::ranges::copy(chunk, reinterpret_cast<T*>(link.outbox(0)));
    link.exchange(call, Pattern::kShare, chunk.size_bytes());
    std::copy_n(received(0), chunk.size(), chunk.begin());
    for (int peer = 1; peer < world_size_; ++peer) {
      std::transform(chunk.begin(), chunk.end(), received(peer), chunk.begin(),
                     [&](T a, T b) { return combine(a, b, reduction); });
    }
    values = values.subspan(chunk.size());
  } while (!values.empty());
}

}  // namespace shardrun::comm
