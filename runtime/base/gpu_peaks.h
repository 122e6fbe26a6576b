#pragma once

#include <optional>
#include <string>

namespace shardrun {

/// NVIDIA's figures in TFLOP/s, for dense matmuls that sum in fp32.
struct GpuPeaks {
  double fp32 = 0;
  /// The same as fp32 before Ampere.
  double tf32 = 0;
  double in_16_bits = 0;
};

/// Looks a GPU up by the name that the driver gives it. Unset for an unknown model, and for a MIG slice.
std::optional<GpuPeaks> gpu_peaks(const std::string& name);

}  // namespace shardrun
