#include "runtime/zero/state/staging.h"

#include <algorithm>
#include <utility>

#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace shardrun::zero {
namespace {

constexpr std::size_t kMaxReturning = 2;

}  // namespace

Staging::Staging(c10::Device compute_device) {
  if (compute_device.is_cpu()) return;
  stream_ = c10::impl::VirtualGuardImpl(compute_device.type()).getStreamFromGlobalPool(compute_device);
}

at::Tensor Staging::fetch(offload::StateArray& array, offload::Range range, c10::Device device) {
  const auto overlaps = [&](const Return& other) {
    return other.array == &array && other.range.overlaps(range);
  };
  while (std::ranges::any_of(returning_, overlaps)) finish_oldest();

  at::Tensor values = array.load(range);
  if (values.device() == device) return values;
  return buffer(range.numel, values.scalar_type(), device).copy_(values, /*non_blocking=*/!device.is_cpu());
}

at::Tensor Staging::blank(offload::StateArray& array, offload::Range range, at::ScalarType dtype,
                          c10::Device device) {
  return array.device() == device ? array.blank(range) : buffer(range.numel, dtype, device);
}

void Staging::put_back(offload::StateArray& array, offload::Range range, const at::Tensor& values) {
  if (values.device() == array.device()) {
    array.store(range, values);
    return;
  }
  if (returning_.size() == kMaxReturning) finish_oldest();
  const at::Tensor destination = array.blank(range);
  comm::StreamEvent copied = on_copy_stream([&] { destination.copy_(values, /*non_blocking=*/true); });
  returning_.push_back({&array, range, values, destination, std::move(copied)});
}

void Staging::drain() {
  while (!returning_.empty()) finish_oldest();
}

void Staging::finish_copies() {
  const comm::StreamEvent end = on_copy_stream([] {});
  end.block_host();
}

comm::StreamEvent Staging::on_copy_stream(const std::function<void()>& work) {
  if (!stream_) {
    work();
    return {};
  }
  comm::StreamEvent(comm::current_stream(stream_->device())).block(*stream_);
  const c10::StreamGuard guard(*stream_);
  work();
  return comm::StreamEvent(*stream_);
}

void Staging::finish_oldest() {
  const Return oldest = std::move(returning_.front());
  returning_.pop_front();
  oldest.copied.block_host();
  oldest.array->store(oldest.range, oldest.destination);
}

at::Tensor Staging::buffer(std::int64_t numel, at::ScalarType dtype, c10::Device device) const {
  return at::empty({numel},
                   at::TensorOptions(dtype).device(device).pinned_memory(stream_ && device.is_cpu()));
}

}  // namespace shardrun::zero
