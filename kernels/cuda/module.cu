#include <cstring>

#include <cuda_runtime.h>

#include "kernels/cuda/module.h"

// See Note [The CUDA module].
namespace shardrun::kernels::cuda {
namespace {

static_assert(kSuccess == cudaSuccess && kStubDriver == cudaErrorStubLibrary &&
              kDriverTooOld == cudaErrorInsufficientDriver && kNoDevice == cudaErrorNoDevice &&
              kNoKernelImage == cudaErrorNoKernelImageForDevice &&
              kPtxTooNew == cudaErrorUnsupportedPtxVersion);

__global__ void probe_kernel() {}

/// Returns the error of `work`, and leaves none for the next call to take for its own. The device is not set
/// back, since that could make a context on a GPU that this process does not use.
template <typename Work>
Status on_device(int device, Work work) {
  int current = -1;
  if (cudaGetDevice(&current) != cudaSuccess || current != device) {
    if (const Status status = cudaSetDevice(device); status != kSuccess) {
      cudaGetLastError();
      return status;
    }
  }
  work();
  return cudaGetLastError();
}

template <auto kPass, typename... Arguments>
Status enqueue(Queue queue, Arguments... arguments) {
  return on_device(queue.device, [&] { kPass(arguments..., queue.stream); });
}

const char* error_text(Status status) { return cudaGetErrorString(static_cast<cudaError_t>(status)); }

int driver_version() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

Status device_count(int* count) {
  const Status status = cudaGetDeviceCount(count);
  cudaGetLastError();
  return status;
}

Status properties(int device, Properties* result) {
  cudaDeviceProp found{};
  const Status status = cudaGetDeviceProperties(&found, device);
  cudaGetLastError();
  static_assert(sizeof(found.name) == sizeof(result->name));
  memcpy(result->name, found.name, sizeof(found.name));
  result->major = found.major;
  result->minor = found.minor;
  result->memory_bytes = static_cast<std::int64_t>(found.totalGlobalMem);
  return status;
}

Status load_kernels(int device) {
  cudaFuncAttributes attributes{};
  return on_device(device, [&] { cudaFuncGetAttributes(&attributes, probe_kernel); });
}

Status pin(int device, void* data, std::size_t bytes) {
  return on_device(device, [&] { cudaHostRegister(data, bytes, cudaHostRegisterPortable); });
}

Status unpin(int device, void* data) {
  return on_device(device, [&] { cudaHostUnregister(data); });
}

Module make_module() {
  return {.version = Module::kVersion,
          .runtime_version = CUDART_VERSION,
          .architectures = {__CUDA_ARCH_LIST__},
          .error_text = error_text,
          .driver_version = driver_version,
          .device_count = device_count,
          .properties = properties,
          .load_kernels = load_kernels,
          .pin = pin,
          .unpin = unpin,
          .convert = enqueue<convert>,
          .accumulate = enqueue<accumulate>,
          .update = enqueue<update>,
          .add_lamb_norms = enqueue<add_lamb_norms>,
          .update_quantised = enqueue<update_quantised>,
          .muon_direction = enqueue<muon_direction>,
          .muon_update = enqueue<muon_update>,
          .cross_entropy_forward = enqueue<cross_entropy_forward>,
          .cross_entropy_backward = enqueue<cross_entropy_backward>,
          .norm_forward = enqueue<norm_forward>,
          .norm_backward = enqueue<norm_backward>,
          .activation_forward = enqueue<activation_forward>,
          .activation_backward = enqueue<activation_backward>,
          .rotate = enqueue<rotate>,
          .add_bands = enqueue<add_bands>};
}

const Module kModule = make_module();

}  // namespace
}  // namespace shardrun::kernels::cuda

const shardrun::kernels::cuda::Module* shardrun_cuda_module() { return &shardrun::kernels::cuda::kModule; }
