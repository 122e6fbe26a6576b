#include <cuda_runtime_api.h>
#include <fmt/format.h>
#include <nccl.h>

#include "worker/doctor/gpus.h"

namespace shardrun::worker {
namespace {

std::string format_cuda_version(int code) {
  return code == 0 ? "" : fmt::format("{}.{}", code / 1000, code % 1000 / 10);
}

}  // namespace

Gpus survey_gpus() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  Gpus gpus{.cuda_version = format_cuda_version(CUDART_VERSION),
            .nccl_version = fmt::format("{}.{}.{}", NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH),
            .driver_version = format_cuda_version(driver)};

  int count = 0;
  cudaError_t status = cudaGetDeviceCount(&count);
  for (int index = 0; index < count && status == cudaSuccess; ++index) {
    cudaDeviceProp properties{};
    status = cudaGetDeviceProperties(&properties, index);
    gpus.devices.push_back({.name = status == cudaSuccess ? properties.name : cudaGetErrorString(status),
                            .capability = fmt::format("{}.{}", properties.major, properties.minor),
                            .memory_bytes = static_cast<std::int64_t>(properties.totalGlobalMem)});
  }
  if (gpus.devices.empty())
    gpus.why_none = driver == 0 ? "there is no NVIDIA driver" : cudaGetErrorString(status);
  return gpus;
}

}  // namespace shardrun::worker
