#pragma once

#include <cmath>

#include "kernels/math/host_device.h"

// See Note [Shared formulas].
namespace shardrun::kernels {

/// The statistics of one row. An RMS norm's mean is 0.
struct Moments {
  float mean;
  float inverse_deviation;

  template <typename F>
  SHARDRUN_HD F standardize(F x) const {
    return (x - mean) * inverse_deviation;
  }
};

/// `variance` is the mean square of the row's distances from `mean`.
SHARDRUN_HD Moments moments_from(float mean, float variance, float epsilon) {
  return {mean, 1 / sqrtf(variance + epsilon)};
}

/// The parts of a row's gradient that a norm takes out, since they would only move or stretch the row.
struct Drift {
  /// The mean of gradient x weight; 0 in an RMS norm.
  float shift;
  /// The mean of gradient x weight x standardized input.
  float stretch;

  template <typename F>
  SHARDRUN_HD F input_gradient(F weighted_gradient, F standardized, Moments moments) const {
    return (weighted_gradient - shift - standardized * stretch) * moments.inverse_deviation;
  }
};

}  // namespace shardrun::kernels
