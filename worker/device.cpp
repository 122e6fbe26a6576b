#include "worker/device.h"

#include <cstdlib>
#include <mutex>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "runtime/memory/cpu_allocator.h"
#include "runtime/ops/self_check.h"

namespace shardrun::worker {

c10::Device open_device(std::optional<int> gpu, int threads) {
  memory::install_cpu_allocator();
  at::set_num_threads(threads);
  if (!gpu) return c10::kCPU;

  at::Context& context = at::globalContext();
  // cuBLAS repeats its results only with a fixed workspace.
  ::setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);
  context.setDeterministicAlgorithms(true, /*warn_only=*/false);
  context.setDeterministicFillUninitializedMemory(false);
  context.lazyInitDevice(c10::kCUDA);
  const c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(*gpu));
  c10::impl::VirtualGuardImpl(c10::kCUDA).setDevice(device);
  ops::require_kernels(device);
  return device;
}

std::optional<std::int64_t> device_memory(c10::Device device) {
  if (device.is_cpu()) return std::nullopt;
  return c10::getDeviceAllocator(device.type())->getMemoryInfo(device.index()).second;
}

void seed_dropout(c10::Device device, std::uint64_t seed) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::lock_guard lock(generator.mutex());
  generator.set_current_seed(seed);
}

}  // namespace shardrun::worker
