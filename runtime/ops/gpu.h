#pragma once

#include <cstdint>
#include <string>

#include <c10/core/Device.h>

#include "kernels/cuda/module.h"

/// Everything that needs CUDA's runtime goes through here; see Note [The CUDA module]. A device without an
/// index is the current one.
namespace shardrun::ops {

/// Loads $SHARDRUN_CUDA_MODULE, or else lib/shardrun/cuda.so of the tree that this code is in. Throws
/// InputError if it cannot.
const kernels::cuda::Module& gpu_module();

struct GpuProperties {
  std::string name;
  /// The compute capability.
  int major = 0;
  int minor = 0;
  std::int64_t memory_bytes = 0;
};

/// The driver is asked only once for each GPU. Makes no context.
GpuProperties gpu_properties(c10::Device device);

/// The cudaStream_t of this thread's current stream on the device.
void* native_stream(c10::Device device);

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

/// Throws an InputError that says what to install, unless the driver, our kernels and this PyTorch all serve
/// the GPU. Call it before LibTorch is asked to use the GPU; it also works in a PyTorch without CUDA.
void require_gpu(c10::Device device);

/// Throws unless the status is success: an InputError if the driver or the build does not fit the GPU.
void check_status(kernels::cuda::Status status, c10::Device device);

/// "12.9" for 12090.
std::string format_cuda_version(int version);

}  // namespace shardrun::ops
