#include "worker/rank/device.h"

#include <mutex>

#include <ATen/Context.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "runtime/memory/cpu_allocator.h"
#include "runtime/ops/gpu.h"
#include "runtime/ops/self_check.h"

namespace shardrun::worker {

void open_device(c10::Device device) {
  if (device.is_cpu()) return memory::install_cpu_allocator();
  ops::require_gpu(device);
  at::globalContext().lazyInitDevice(c10::kCUDA);
  c10::impl::VirtualGuardImpl(c10::kCUDA).setDevice(device);
  ops::require_kernels(device);
}

std::optional<std::int64_t> device_memory(c10::Device device) {
  if (device.is_cpu()) return std::nullopt;
  return c10::getDeviceAllocator(device.type())->getMemoryInfo(device.index()).second;
}

std::optional<std::int64_t> peak_device_bytes(c10::Device device) {
  if (device.is_cpu()) return std::nullopt;
  constexpr auto kAllPools = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  return c10::getDeviceAllocator(device.type())
      ->getDeviceStats(device.index())
      .allocated_bytes[kAllPools]
      .peak;
}

void seed_dropout(c10::Device device, std::uint64_t seed) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::lock_guard lock(generator.mutex());
  generator.set_current_seed(seed);
}

}  // namespace shardrun::worker
