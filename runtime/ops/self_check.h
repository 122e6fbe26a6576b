#pragma once

#include <string>
#include <vector>

#include <c10/core/Device.h>

namespace shardrun::ops {

struct KernelCheck {
  std::string kernel;
  /// Empty when the kernel agrees with its reference.
  std::string problem;
};

/// Compares each of our kernels on `device` with its ATen equivalent, or an optimizer's with its portable
/// version, in well under a second.
std::vector<KernelCheck> check_kernels(c10::Device device);

/// Throws an Error that names a kernel which fails its check, or what require_gpu() throws.
void require_kernels(c10::Device device);

}  // namespace shardrun::ops
