#include "runtime/optim/loss_scaler.h"

#include <algorithm>
#include <cmath>

namespace shardrun::optim {
namespace {

// A scale must survive conversion to fp32, also in a run whose gradients are too small ever to overflow.
constexpr double kMaxScale = 0x1p126;

}  // namespace

LossScaler::LossScaler(const config::LossScaleConfig& config, config::Precision precision)
    : config_(config), dynamic_(precision == config::Precision::kFp16 && config.fixed_scale <= 0) {
  if (dynamic_) {
    state_ = {.scale = std::ldexp(1.0, config.initial_scale_power), .credit = config.hysteresis};
  } else if (precision == config::Precision::kFp16) {
    state_.scale = config.fixed_scale;
  }
}

bool LossScaler::update(bool overflowed) {
  if (!dynamic_) return true;
  if (overflowed) {
    state_.clean_steps = 0;
    if (state_.credit > 1) {
      --state_.credit;
      return true;
    }
    if (state_.scale <= config_.min_scale) return false;
    state_.scale = std::max(state_.scale / 2, config_.min_scale);
    return true;
  }
  const bool grows = state_.clean_steps > 0 && state_.clean_steps % config_.window == 0;
  if (grows) state_.scale = std::min(state_.scale * 2, kMaxScale);
  if (grows || config_.consecutive_hysteresis) state_.credit = config_.hysteresis;
  ++state_.clean_steps;
  return true;
}

void LossScaler::restore(const State& state) {
  // A state without credit comes from a run whose scale was not dynamic, and says nothing about this one.
  if (dynamic_ && state.credit > 0) state_ = state;
}

}  // namespace shardrun::optim
