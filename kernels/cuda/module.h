#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/kernels.h"

// Note [The CUDA module]
// All that needs CUDA's runtime is in lib/shardrun/cuda.so, which is loaded when a GPU is first used. It has
// a runtime of its own and no LibTorch, so one build of it serves every PyTorch. The two runtimes share each
// GPU's primary context, and so its memory and streams, but not their last error.
namespace shardrun::kernels::cuda {

/// A cudaError_t.
using Status = int;
inline constexpr Status kSuccess = 0;
inline constexpr Status kStubDriver = 34;
inline constexpr Status kDriverTooOld = 35;
inline constexpr Status kNoDevice = 100;
inline constexpr Status kNoKernelImage = 209;
inline constexpr Status kPtxTooNew = 222;

struct Properties {
  char name[256];
  int major;
  int minor;
  std::int64_t memory_bytes;
};

/// Where a pass runs.
struct Queue {
  int device;
  Stream stream;
};

/// A function that is given a device makes it the thread's current one, except for `properties`.
struct Module {
  /// Raise it with any change to this table or to a pass.
  static constexpr int kVersion = 3;
  int version;

  /// 12090 is CUDA 12.9.
  int runtime_version;
  /// The compute capabilities that it was compiled for, with 750 for 7.5. Zeros fill the rest.
  int architectures[32];

  const char* (*error_text)(Status);
  /// The newest CUDA that the driver supports, or 0 without a driver.
  int (*driver_version)();
  Status (*device_count)(int* count);
  Status (*properties)(int device, Properties* properties);
  /// Fails unless the device can run the kernels.
  Status (*load_kernels)(int device);

  /// Page-locks host memory, for all devices.
  Status (*pin)(int device, void* data, std::size_t bytes);
  Status (*unpin)(int device, void* data);

  /// As in kernels.h. Each says whether its launches succeeded.
  Status (*convert)(Queue, const Convert&);
  Status (*accumulate)(Queue, const Accumulate&, double* squares, double* scratch);
  Status (*update)(Queue, const Update&);
  Status (*add_lamb_norms)(Queue, const Update&, double* sums, double* scratch);
  Status (*update_quantised)(Queue, const Update&, const QuantisedMoments&);
  Status (*muon_direction)(Queue, const Update&, Bf16* direction);
  Status (*muon_update)(Queue, const Update&, const Bf16* orthogonalised);
  Status (*cross_entropy_forward)(Queue, const CrossEntropy&, float* loss, double* scratch);
  Status (*cross_entropy_backward)(Queue, const CrossEntropy&, const float* upstream);
  Status (*norm_forward)(Queue, const NormForward&);
  Status (*norm_backward)(Queue, const NormBackward&, Drift* scratch);
  Status (*activation_forward)(Queue, const Activation&, void* output);
  Status (*activation_backward)(Queue, const Activation&, const ActivationGradients&);
  Status (*rotate)(Queue, const Rotate&);
  Status (*add_bands)(Queue, const AddBands&);
};

}  // namespace shardrun::kernels::cuda

/// The module's only symbol.
extern "C" [[gnu::visibility("default")]] const shardrun::kernels::cuda::Module* shardrun_cuda_module();
