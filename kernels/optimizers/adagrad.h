#pragma once

#include "kernels/optimizers/base/optimizer.h"

namespace shardrun::kernels {

/// See Note [An optimizer is one file].
struct Adagrad {
  static Description describe() {
    return {.name = "Adagrad",
            .optim_names = "adagrad",
            .deepspeed_types = "Adagrad",
            .torch_classes = "Adagrad",
            .hyperparameters = {{"lr", kNumber, 0.01},
                                {"weight_decay", kNumber, 0},
                                {"eps", kNumber, 1e-10, "Added to the divisor"}}};
  }
  static constexpr std::string_view kMoments = "sum";

  float rate, decay, epsilon;

  void prepare(const Hyperparameters& value, const Step& /*step*/) {
    rate = value("lr");
    decay = value("weight_decay");
    epsilon = value("eps");
  }

  template <typename Math, typename F>
  SHARDRUN_HD void update(F& weight, F gradient, F& sum) const {
    gradient += decay * weight;
    sum += gradient * gradient;
    weight -= rate * divide_or_zero(gradient, Math::sqrt(sum) + epsilon);
  }
};

}  // namespace shardrun::kernels
