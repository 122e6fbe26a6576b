#pragma once

#include "kernels/optimizers/base/optimizer.h"

namespace shardrun::kernels {

struct Sgd {
  static Description describe() {
    return {.name = "SGD",
            .optim_names = "sgd",
            .deepspeed_types = "SGD",
            .torch_classes = "SGD",
            .hyperparameters = {{"lr", kNumber, 0.001},
                                {"weight_decay", kNumber, 0},
                                {"momentum", kNumber, 0},
                                {"dampening", kNumber, 0},
                                {"nesterov", kSwitch, 0}},
            .conflict = [](const Hyperparameters& value) {
              const bool fits = value("nesterov") == 0 || (value("momentum") != 0 && value("dampening") == 0);
              return fits ? "" : "{nesterov}, which needs a momentum above 0 and no dampening";
            }};
  }
  static constexpr std::string_view kMoments = "momentum_buffer";
  static bool keeps_last_moment(const Hyperparameters& value) { return value("momentum") != 0; }

  Average average;
  float rate, decay;
  bool nesterov;

  void prepare(const Hyperparameters& value, const Step& step) {
    average.keep = value("momentum");
    // The buffer starts as the first gradient, undampened.
    average.gain = step.count == 1 ? 1 : 1 - value("dampening");
    rate = value("lr");
    decay = value("weight_decay");
    nesterov = value("nesterov") != 0;
  }

  template <typename Math, typename F>
  SHARDRUN_HD void update(F& weight, F gradient) const {
    weight -= rate * (gradient + decay * weight);
  }

  template <typename Math, typename F>
  SHARDRUN_HD void update(F& weight, F gradient, F& buffer) const {
    gradient += decay * weight;
    buffer = average(buffer, gradient);
    weight -= rate * (nesterov ? gradient + average.keep * buffer : buffer);
  }
};

}  // namespace shardrun::kernels
