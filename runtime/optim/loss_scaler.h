#pragma once

#include <cstdint>

#include "runtime/config/engine_config.h"

namespace shardrun::optim {

/// DeepSpeed's dynamic loss scale. Outside fp16 the scale is always 1.
class LossScaler {
 public:
  struct State {
    double scale = 1;
    int credit = 0;
    std::int64_t clean_steps = 0;
  };

  LossScaler(const config::LossScaleConfig& config, config::Precision precision);

  double scale() const { return state_.scale; }

  /// Once per optimizer step, after its gradients were unscaled. Returns false when the step
  /// overflowed and the scale should shrink but is at its floor.
  [[nodiscard]] bool update(bool overflowed);

  const State& state() const { return state_; }
  /// Does nothing unless the scale is dynamic.
  void restore(const State& state);

 private:
  config::LossScaleConfig config_;
  bool dynamic_;
  State state_;
};

}  // namespace shardrun::optim
