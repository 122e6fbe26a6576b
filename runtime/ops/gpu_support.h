#pragma once

#include <string>
#include <string_view>

#include "runtime/ops/gpu.h"

namespace shardrun::ops {

/// What decides whether a PyTorch can use a GPU. CUDA 12.9 is 12090.
struct TorchOnGpu {
  /// 0 in a build without CUDA.
  int torch_cuda_version = 0;
  bool torch_sees_gpus = false;
  /// The text of torch.__config__.show(), whose flags of nvcc name the architectures.
  std::string torch_config;
  int driver_version = 0;
  GpuProperties gpu;
};

/// Says why this PyTorch cannot use the GPU, and which one to install. Empty if it can.
std::string torch_problem(const TorchOnGpu& facts);

/// "Tesla T4 (compute capability 7.5)"
std::string describe(const GpuProperties& gpu);

}  // namespace shardrun::ops
