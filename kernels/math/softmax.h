#pragma once

#include <cfloat>

#include "kernels/math/host_device.h"

// See Note [Shared formulas].
namespace shardrun::kernels {

/// Where the search for a row's maximum starts. It is finite so that a logit of -inf weighs 0, not NaN.
inline constexpr float kLowestLogit = -FLT_MAX;

/// A row's softmax denominator. The parts stay apart, as their sum would round away the small one.
struct Normalizer {
  float max;
  /// log(sum(exp(logit - max)))
  float log_sum;

  template <typename F>
  SHARDRUN_HD F log_probability(F logit) const {
    return (logit - max) - log_sum;
  }
};

/// `target` is 1 for the label's logit and 0 for the others.
template <typename Math, typename F>
SHARDRUN_HD F logit_gradient(F logit, float target, Normalizer row, float upstream) {
  return (Math::exp(row.log_probability(logit)) - target) * upstream;
}

}  // namespace shardrun::kernels
