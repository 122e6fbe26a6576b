#pragma once

namespace shardrun::kernels {

/// One step of one optimizer, as a kernel is given it. Optimizer::rule makes it.
struct Rule {
  static constexpr int kMaxMoments = 4;

  /// Its position in optimizers().
  int optimizer = 0;
  int moment_count = 0;
  float gradient_scale = 1;
  /// The bytes of the optimizer's struct.
  unsigned char coefficients[64] = {};
};

}  // namespace shardrun::kernels
