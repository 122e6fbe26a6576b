#include "runtime/comm/backend_transport.h"

#include <algorithm>

#include <ATen/ops/empty.h>

namespace shardrun::comm {
namespace {

/// Keeps every piece of a staging buffer aligned for wide loads.
constexpr std::int64_t kPieceUnit = 64;

}  // namespace

BackendTransport::BackendTransport(const GroupOptions& options, Summing summing, std::int64_t staging_bytes)
    : rank_(options.rank),
      world_size_(options.world_size),
      device_(options.device),
      summing_(summing),
      staging_bytes_(std::max<std::int64_t>(staging_bytes / sizeof(float), world_size_ * kPieceUnit) *
                     sizeof(float)) {}

void BackendTransport::all_gather(const Call& call, const at::Tensor& shard, const at::Tensor& full) {
  if (call.numel == 0) return;
  const PlainDispatch plain;
  const at::Tensor own = slice(full, rank_ * call.numel, call.numel);
  copy_flat(shard, own);
  plain_all_gather(own, slice(full, 0, full.numel()));
}

void BackendTransport::reduce_scatter(const Call& call, const Summation& sum) {
  const PlainDispatch plain;
  const at::ScalarType dtype = summing_ == Summing::kWidened ? at::kFloat : call.dtype;
  const std::int64_t room = staging_bytes_ / static_cast<std::int64_t>(c10::elementSize(dtype));
  const std::int64_t most = room / world_size_ / kPieceUnit * kPieceUnit;
  for (std::int64_t begin = 0; begin < call.numel; begin += most) {
    const std::int64_t numel = std::min(most, call.numel - begin);
    const std::vector<at::Tensor> parts = exchange(pack(sum.full, call, begin, numel, dtype));
    ops::accumulate(parts, slice(sum.shard, begin, numel), sum.onto, sum.squares);
  }
}

void BackendTransport::all_to_all(const Call& call, const Exchange& exchange) {
  if (call.numel == 0) return;
  const PlainDispatch plain;
  plain_all_to_all(exchange);
}

/// Allocated at first use, and so on the stream that uses it.
at::Tensor BackendTransport::staging(at::Tensor& buffer, std::int64_t numel, at::ScalarType dtype) const {
  if (!buffer.defined()) buffer = at::empty({staging_bytes_}, at::TensorOptions(at::kByte).device(device_));
  return slice(buffer.view(dtype), 0, numel);
}

/// Elements [begin, begin + numel) of every rank's slice, side by side.
at::Tensor BackendTransport::pack(const at::Tensor& full, const Call& call, std::int64_t begin,
                                  std::int64_t numel, at::ScalarType dtype) {
  if (numel == call.numel && full.numel() == numel * world_size_ && dtype == call.dtype) {
    return slice(full, 0, full.numel());
  }
  at::Tensor packed = staging(outgoing_, numel * world_size_, dtype);
  const std::int64_t whole_slices = full.numel() / call.numel;
  if (whole_slices > 0) {
    const at::Tensor slices = slice(full, 0, whole_slices * call.numel).view({whole_slices, call.numel});
    slice(packed, 0, whole_slices * numel).view({whole_slices, numel}).copy_(slices.narrow(1, begin, numel));
  }
  if (whole_slices < world_size_) {
    const at::Tensor last = slice(full, whole_slices * call.numel + begin, numel);
    copy_flat(last, slice(packed, whole_slices * numel, last.numel()));
    slice(packed, whole_slices * numel + last.numel(), packed.numel()).zero_();
  }
  return packed;
}

/// What this rank must add onto its shard.
std::vector<at::Tensor> BackendTransport::exchange(const at::Tensor& packed) {
  const std::int64_t numel = packed.numel() / world_size_;
  if (summing_ == Summing::kWidened) {
    const at::Tensor total = staging(incoming_, numel, at::kFloat);
    plain_reduce_scatter(packed, total);
    return {total};
  }
  const at::Tensor received = staging(incoming_, packed.numel(), packed.scalar_type());
  const std::vector<std::int64_t> lengths(world_size_, numel);
  plain_all_to_all({.from = packed, .to = received, .sends = lengths, .receives = lengths});
  std::vector<at::Tensor> parts(world_size_);
  for (int peer = 0; peer < world_size_; ++peer) parts[peer] = slice(received, peer * numel, numel);
  return parts;
}

}  // namespace shardrun::comm
