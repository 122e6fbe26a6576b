#pragma once

#include "kernels/optimizers/base/optimizer.h"

namespace shardrun::kernels {

/// AdamW shrinks the weight. Without decoupled_weight_decay it is Adam, which adds the decay to the gradient.
struct Adam {
  static Description describe() {
    return {.name = "Adam",
            .optim_names =
                "adamw_torch adamw_torch_fused adamw_torch_xla adamw_torch_npu_fused adamw_apex_fused "
                "adamw_anyprecision adamw_hf adamw paged_adamw_32bit",
            .deepspeed_types = "Adam AdamW",
            .torch_classes = "Adam AdamW",
            .hyperparameters = {{"lr", kNumber, 0.001},
                                {"weight_decay", kNumber, 0},
                                {"beta1", kFraction, 0.9},
                                {"beta2", kFraction, 0.999},
                                {"eps", kNumber, 1e-8},
                                {"bias_correction", kSwitch, 1, "", Hyperparameter::kDeepSpeedAndPython},
                                {"decoupled_weight_decay", kSwitch, 1, "", Hyperparameter::kPython}}};
  }
  static constexpr std::string_view kMoments = "exp_avg exp_avg_sq";

  Average first, second;
  float rate, decay, shrink, root_scale, epsilon;

  void prepare(const Hyperparameters& value, const Step& step) {
    const bool corrected = value("bias_correction") != 0;
    const bool decoupled = value("decoupled_weight_decay") != 0;
    first = Average::keeping(value("beta1"));
    second = Average::keeping(value("beta2"));
    rate = value("lr") / (corrected ? step.bias(value("beta1")) : 1);
    decay = decoupled ? 0 : value("weight_decay");
    shrink = decoupled ? 1 - value("lr") * value("weight_decay") : 1;
    root_scale = corrected ? 1 / std::sqrt(step.bias(value("beta2"))) : 1;
    epsilon = value("eps");
  }

  template <typename Math, typename F>
  SHARDRUN_HD void update(F& weight, F gradient, F& exp_avg, F& exp_avg_sq) const {
    gradient += decay * weight;
    exp_avg = first(exp_avg, gradient);
    exp_avg_sq = second(exp_avg_sq, gradient * gradient);
    weight = shrink * weight - rate * divide_or_zero(exp_avg, Math::sqrt(exp_avg_sq) * root_scale + epsilon);
  }
};

}  // namespace shardrun::kernels
