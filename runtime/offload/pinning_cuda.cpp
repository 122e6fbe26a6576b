#include <c10/cuda/CUDAFunctions.h>
#include <cuda_runtime_api.h>

#include "runtime/offload/pinning.h"

namespace shardrun::offload {

bool can_pin() { return c10::cuda::device_count() > 0; }

std::shared_ptr<void> pin(void* data, std::size_t bytes) {
  if (cudaHostRegister(data, bytes, cudaHostRegisterPortable) != cudaSuccess) {
    // Clears the error, which the next kernel launch would otherwise report as its own.
    cudaGetLastError();
    return nullptr;
  }
  return {data, [](void* pinned) { cudaHostUnregister(pinned); }};
}

}  // namespace shardrun::offload
