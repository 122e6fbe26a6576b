#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "kernels/optimizers/base/rule.h"
// CMake writes this one, with for_each_formula().
#include "optimizer_list.h"

/// How a kernel calls an optimizer's struct, which is its Formula; see Note [An optimizer is one file].
namespace shardrun::kernels {

template <typename Formula>
constexpr int kMomentCount =
    Formula::kMoments.empty() ? 0 : 1 + std::count(Formula::kMoments.begin(), Formula::kMoments.end(), ' ');

template <typename Formula>
concept MayDropAMoment = requires { &Formula::keeps_last_moment; };

template <typename Formula>
SHARDRUN_HD Formula formula_of(const Rule& rule) {
  Formula formula;
  memcpy(&formula, rule.coefficients, sizeof(formula));
  return formula;
}

/// Calls `visit` with the rule's formula, and with its count of moments as a std::integral_constant.
template <typename Visit>
void with_formula(const Rule& rule, Visit visit) {
  int position = 0;
  for_each_formula([&](auto blank) {
    using Formula = decltype(blank);
    constexpr int kAll = kMomentCount<Formula>;
    if (position++ != rule.optimizer) return;
    if constexpr (MayDropAMoment<Formula>) {
      if (rule.moment_count < kAll)
        return visit(formula_of<Formula>(rule), std::integral_constant<int, kAll - 1>{});
    }
    visit(formula_of<Formula>(rule), std::integral_constant<int, kAll>{});
  });
}

/// One element's state.
template <typename F>
struct Slot {
  F master;
  F moments[Rule::kMaxMoments];
};

/// Calls the formula's update() with the slot's first kCount moments.
template <int kCount, typename Math, typename Formula, typename F, typename... Rest>
SHARDRUN_HD void take_step(const Formula& formula, Slot<F>& slot, F gradient, Rest&... rest) {
  if constexpr (kCount == 0) {
    formula.template update<Math>(slot.master, gradient, rest...);
  } else {
    take_step<kCount - 1, Math>(formula, slot, gradient, slot.moments[kCount - 1], rest...);
  }
}

}  // namespace shardrun::kernels
