#pragma once

#include <type_traits>

#include "kernels/math/host_device.h"

// See Note [Shared formulas].
namespace shardrun::kernels {

enum class Rule { kAdam, kLamb, kLion, kAdagrad, kSgd, kMomentumSgd };

SHARDRUN_HD constexpr int moment_count(Rule rule) {
  if (rule == Rule::kAdam || rule == Rule::kLamb) return 2;
  return rule == Rule::kSgd ? 0 : 1;
}

/// Calls `visit` with the rule as a std::integral_constant.
template <typename Visit>
void with_rule(Rule rule, Visit visit) {
  switch (rule) {
    case Rule::kAdam:
      return visit(std::integral_constant<Rule, Rule::kAdam>{});
    case Rule::kLamb:
      return visit(std::integral_constant<Rule, Rule::kLamb>{});
    case Rule::kLion:
      return visit(std::integral_constant<Rule, Rule::kLion>{});
    case Rule::kAdagrad:
      return visit(std::integral_constant<Rule, Rule::kAdagrad>{});
    case Rule::kSgd:
      return visit(std::integral_constant<Rule, Rule::kSgd>{});
    case Rule::kMomentumSgd:
      return visit(std::integral_constant<Rule, Rule::kMomentumSgd>{});
  }
}

/// A running average: keep x old + gain x new. The gain is rounded on its own, because 1 - 0.999f is off
/// by one part in 80,000.
struct Average {
  float keep = 0;
  float gain = 0;

  template <typename F>
  SHARDRUN_HD F operator()(F average, F value) const {
    return keep * average + gain * value;
  }
};

/// What one step applies to every element.
struct Coefficients {
  float gradient_scale = 1;
  /// The learning rate, with any bias correction and trust ratio.
  float step_size = 0;
  /// The multiple of the master that joins the gradient or, in Lamb, the direction.
  float decay = 0;
  /// Decoupled decay: what the master is multiplied by.
  float shrink = 1;
  Average first;
  Average second;
  /// Adam: corrects the bias of the second moment's root.
  float root_scale = 1;
  float epsilon = 0;
  float epsilon_inside_root = 0;
  bool nesterov = false;
};

/// One element's state. A rule uses the first moment_count() moments.
template <typename F>
struct Slot {
  F master;
  F first;
  F second;
};

/// Padding has no gradient, and must stay zero even when epsilon is.
template <typename F>
SHARDRUN_HD F divide_or_zero(F dividend, F divisor) {
  return divisor == 0.0F ? F{} : dividend / divisor;
}

template <typename F>
SHARDRUN_HD F sign(F x) {
  return x > 0.0F ? F{} + 1.0F : (x < 0.0F ? F{} - 1.0F : x);
}

/// Advances both moments, and returns the direction that they give.
template <typename Math, typename F>
SHARDRUN_HD F adam_direction(Slot<F>& slot, F gradient, const Coefficients& k) {
  slot.first = k.first(slot.first, gradient);
  slot.second = k.second(slot.second, gradient * gradient);
  const F root = Math::sqrt(slot.second + k.epsilon_inside_root);
  return divide_or_zero(slot.first, root * k.root_scale + k.epsilon);
}

/// Advances the moments, and returns the direction against which the master is to move.
template <Rule kRule, typename Math, typename F>
SHARDRUN_HD F direction(Slot<F>& slot, F raw_gradient, const Coefficients& k) {
  const F decay = k.decay * slot.master;
  const F scaled = k.gradient_scale * raw_gradient;
  const F gradient = kRule == Rule::kLamb ? scaled : scaled + decay;
  if constexpr (kRule == Rule::kAdam) {
    return adam_direction<Math>(slot, gradient, k);
  } else if constexpr (kRule == Rule::kLamb) {
    return adam_direction<Math>(slot, gradient, k) + decay;
  } else if constexpr (kRule == Rule::kLion) {
    const F blend = k.first(slot.first, gradient);
    slot.first = k.second(slot.first, gradient);
    return sign(blend);
  } else if constexpr (kRule == Rule::kAdagrad) {
    slot.first = slot.first + gradient * gradient;
    return divide_or_zero(gradient, Math::sqrt(slot.first) + k.epsilon);
  } else if constexpr (kRule == Rule::kMomentumSgd) {
    slot.first = k.first(slot.first, gradient);
    return k.nesterov ? gradient + k.first.keep * slot.first : slot.first;
  } else {
    return gradient;
  }
}

template <Rule kRule, typename Math, typename F>
SHARDRUN_HD void take_step(Slot<F>& slot, F raw_gradient, const Coefficients& k) {
  const F along = direction<kRule, Math>(slot, raw_gradient, k);
  slot.master = k.shrink * slot.master - k.step_size * along;
}

}  // namespace shardrun::kernels
