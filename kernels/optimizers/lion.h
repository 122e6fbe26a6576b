#pragma once

#include "kernels/optimizers/base/optimizer.h"

namespace shardrun::kernels {

struct Lion {
  static Description describe() {
    return {.name = "Lion",
            .optim_names = "lion lion_32bit paged_lion_32bit",
            .deepspeed_types = "Lion",
            .hyperparameters = {{"lr", kNumber, 0.001},
                                {"weight_decay", kNumber, 0},
                                {"beta1", kFraction, 0.9},
                                {"beta2", kFraction, 0.999}}};
  }
  static constexpr std::string_view kMoments = "exp_avg";

  Average blend, average;
  float rate, shrink;

  void prepare(const Hyperparameters& value, const Step& /*step*/) {
    blend = Average::keeping(value("beta1"));
    average = Average::keeping(value("beta2"));
    rate = value("lr");
    shrink = 1 - value("lr") * value("weight_decay");
  }

  template <typename Math, typename F>
  SHARDRUN_HD void update(F& weight, F gradient, F& exp_avg) const {
    weight = shrink * weight - rate * sign(blend(exp_avg, gradient));
    exp_avg = average(exp_avg, gradient);
  }
};

}  // namespace shardrun::kernels
