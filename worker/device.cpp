#include "worker/device.h"

#include <cstdlib>
#include <mutex>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "runtime/memory/cpu_allocator.h"
#include "runtime/ops/gpu.h"
#include "runtime/ops/matmul.h"
#include "runtime/ops/self_check.h"
#include "runtime/zero/engine.h"

namespace shardrun::worker {
namespace {

void make_deterministic(at::Context& context) {
  // cuBLAS repeats its results only with a fixed workspace.
  ::setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);
  context.setDeterministicAlgorithms(true, /*warn_only=*/false);
  context.setDeterministicFillUninitializedMemory(false);
}

c10::Device open_gpu(const protocol::Assignment& assignment, const config::Job& job) {
  const c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(assignment.gpu.value()));
  ops::require_gpu(device);
  ops::require_matmuls(device, zero::compute_type(assignment.precision));
  at::Context& context = at::globalContext();
  // verify allows only for the rounding that sharding adds.
  if (job.full_determinism || assignment.command == protocol::Command::kVerify) make_deterministic(context);
  context.lazyInitDevice(c10::kCUDA);
  c10::impl::VirtualGuardImpl(c10::kCUDA).setDevice(device);
  ops::require_kernels(device);
  context.setAllowTF32CuBLAS(job.tf32);
  context.setAllowTF32CuDNN(job.tf32);
  return device;
}

}  // namespace

c10::Device open_device(const protocol::Assignment& assignment, const config::Job& job,
                        const Notify& notify) {
  memory::install_cpu_allocator();
  at::set_num_threads(assignment.threads);
  const c10::Device device = assignment.gpu ? open_gpu(assignment, job) : c10::kCPU;
  if (job.tf32 && (device.is_cpu() || ops::gpu_properties(device).major < 8))
    notify("tf32 has no effect: it needs a GPU of compute capability 8.0 or more");
  return device;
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
