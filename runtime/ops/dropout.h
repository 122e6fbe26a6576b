#pragma once

#include <cstdint>

#include <c10/core/Device.h>

#include "kernels/math/dropout.h"

namespace shardrun::ops {

/// Identifies one dropout mask, which kernels compute from the seed and never store. The probability is
/// rounded to a multiple of 2^-24.
struct Dropout {
  double probability = 0;
  std::int64_t seed = 0;

  /// Takes the seed from the device's default generator, unless the probability is 0. It does not wait for a
  /// GPU.
  static Dropout draw(double probability, c10::Device device);

  kernels::Dropout for_kernel() const;
};

}  // namespace shardrun::ops
