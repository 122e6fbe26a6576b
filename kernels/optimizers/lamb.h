#pragma once

#include "kernels/optimizers/base/optimizer.h"

namespace shardrun::kernels {

/// Its rate depends on the norms of a whole parameter and of its direction, so the engine first makes a pass
/// of its own for those. optim::trust_ratio() turns them into Step::trust_ratio.
struct Lamb {
  static Description describe() {
    constexpr auto kScope = Hyperparameter::kDeepSpeedAndPython;
    return {.name = "Lamb",
            .optim_names = "lamb",
            .deepspeed_types = "Lamb",
            .hyperparameters = {{"lr", kNumber, 0.001},
                                {"weight_decay", kNumber, 0},
                                {"beta1", kFraction, 0.9},
                                {"beta2", kFraction, 0.999},
                                {"eps", kNumber, 1e-8},
                                {"bias_correction", kSwitch, 1, "", kScope},
                                {"min_coeff", kNumber, 0.01, "The least trust ratio", kScope},
                                {"max_coeff", kNumber, 10, "The greatest trust ratio", kScope},
                                {"eps_inside_sqrt", kSwitch, 0, "", kScope}},
            .conflict = [](const Hyperparameters& value) {
              return value("min_coeff") > value("max_coeff") ? "{min_coeff}, but {max_coeff}, which is less"
                                                             : "";
            }};
  }
  static constexpr std::string_view kMoments = "exp_avg exp_avg_sq";

  Average first, second;
  float rate, decay, inner_epsilon, outer_epsilon;

  void prepare(const Hyperparameters& value, const Step& step) {
    const auto bias = [&](const char* beta) {
      return value("bias_correction") != 0 ? step.bias(value(beta)) : 1;
    };
    const bool inside = value("eps_inside_sqrt") != 0;
    first = Average::keeping(value("beta1"));
    second = Average::keeping(value("beta2"));
    rate = value("lr") * (step.trust_ratio * std::sqrt(bias("beta2")) / bias("beta1"));
    decay = value("weight_decay");
    inner_epsilon = inside ? value("eps") : 0;
    outer_epsilon = inside ? 0 : value("eps");
  }

  /// Advances the moments, and returns the direction against which the weight is to move.
  template <typename Math, typename F>
  SHARDRUN_HD F direction(F weight, F gradient, F& exp_avg, F& exp_avg_sq) const {
    exp_avg = first(exp_avg, gradient);
    exp_avg_sq = second(exp_avg_sq, gradient * gradient);
    return divide_or_zero(exp_avg, Math::sqrt(exp_avg_sq + inner_epsilon) + outer_epsilon) + decay * weight;
  }

  template <typename Math, typename F>
  SHARDRUN_HD void update(F& weight, F gradient, F& exp_avg, F& exp_avg_sq) const {
    weight -= rate * direction<Math>(weight, gradient, exp_avg, exp_avg_sq);
  }
};

}  // namespace shardrun::kernels
