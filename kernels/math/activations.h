#pragma once

#include <type_traits>

#include "kernels/math/host_device.h"

// See Note [Shared formulas].
namespace shardrun::kernels {

/// The activation functions. Each is x times a gate that rises from 0 to 1.
enum class Curve { kGelu, kTanhGelu, kSilu };

/// Calls `visit` with the curve as a std::integral_constant.
template <typename Visit>
void with_curve(Curve curve, Visit visit) {
  switch (curve) {
    case Curve::kGelu:
      return visit(std::integral_constant<Curve, Curve::kGelu>{});
    case Curve::kTanhGelu:
      return visit(std::integral_constant<Curve, Curve::kTanhGelu>{});
    case Curve::kSilu:
      return visit(std::integral_constant<Curve, Curve::kSilu>{});
  }
}

template <typename F>
struct Point {
  F value;
  F slope;
};

template <typename Math, typename F>
SHARDRUN_HD Point<F> sigmoid(F x) {
  const F small = Math::exp(-Math::abs(x));
  const F upper = Math::reciprocal(small + 1.0F);
  const F lower = small * upper;
  return {x < 0.0F ? lower : upper, lower * upper};
}

/// The normal distribution and its density, which share an exponential. The tail is formula 7.1.26 of
/// Abramowitz and Stegun, and right to 1e-7.
template <typename Math, typename F>
SHARDRUN_HD Point<F> normal_distribution(F x) {
  const F bell = Math::exp(x * x * -0.5F);
  const F t = Math::reciprocal(
      Math::multiply_add(Math::abs(x), Math::broadcast(0.3275911F * 0.70710678F), Math::broadcast(1)));
  F series = Math::broadcast(1.061405429F / 2);
  series = Math::multiply_add(series, t, Math::broadcast(-1.453152027F / 2));
  series = Math::multiply_add(series, t, Math::broadcast(1.421413741F / 2));
  series = Math::multiply_add(series, t, Math::broadcast(-0.284496736F / 2));
  series = Math::multiply_add(series, t, Math::broadcast(0.254829592F / 2));
  const F tail = series * t * bell;
  return {x < 0.0F ? tail : 1.0F - tail, bell * 0.39894228F};
}

template <Curve kCurve, typename Math, typename F>
SHARDRUN_HD Point<F> gate(F x) {
  if constexpr (kCurve == Curve::kGelu) {
    return normal_distribution<Math>(x);
  } else if constexpr (kCurve == Curve::kTanhGelu) {
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    constexpr float kLinear = 2 * 0.79788456F;
    constexpr float kCubic = kLinear * 0.044715F;
    const F square = x * x;
    const Point<F> outer =
        sigmoid<Math>(x * Math::multiply_add(square, Math::broadcast(kCubic), Math::broadcast(kLinear)));
    return {outer.value,
            outer.slope * Math::multiply_add(square, Math::broadcast(3 * kCubic), Math::broadcast(kLinear))};
  } else {
    return sigmoid<Math>(x);
  }
}

template <Curve kCurve, typename Math, typename F>
SHARDRUN_HD Point<F> activate(F x) {
  const Point<F> factor = gate<kCurve, Math>(x);
  return {x * factor.value, Math::multiply_add(x, factor.slope, factor.value)};
}

}  // namespace shardrun::kernels
