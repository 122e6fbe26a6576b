#pragma once

#include <algorithm>

#include "kernels/optimizers/adam.h"

namespace shardrun::kernels {

/// torch.optim.Muon for the hidden matrices; see Note [Muon on shards]. The element-wise formula that it
/// inherits is the AdamW of all other parameters.
struct Muon : Adam {
  static Description describe() {
    constexpr auto kDerived = Hyperparameter::kPython;
    return {.name = "Muon",
            .optim_names = "muon",
            .deepspeed_types = "Muon",
            .hyperparameters = {{"lr", kNumber, 0.02},
                                {"weight_decay", kNumber, 0},
                                {"beta1", kFraction, 0.9},
                                {"beta2", kFraction, 0.95},
                                {"eps", kNumber, 1e-10},
                                {"momentum", kNumber, 0.95},
                                {"nesterov", kSwitch, 1},
                                {"ns_steps", kNumber, 5, "The number of Newton-Schulz iterations"},
                                {"ns_eps", kNumber, 1e-7, "The least norm by which a matrix is divided"},
                                {.name = "adjust_lr_fn",
                                 .type = kChoice,
                                 .fallback = 0,
                                 .meaning = "How a matrix's rate follows from its shape",
                                 .choices = "original match_rms_adamw"},
                                // These multiply lr, so that one schedule moves both rates.
                                {"muon_lr_factor", kNumber, 1, "", kDerived},
                                {"adam_lr_factor", kNumber, 3e-4 / 0.02, "", kDerived}},
            .conflict =
                [](const Hyperparameters& value) {
                  if (value("momentum") >= 1) return "{momentum}, but it must be below 1";
                  if (value("ns_eps") == 0) return "{ns_eps}, but it must be above 0";
                  const double steps = value("ns_steps");
                  const bool fits = steps == std::floor(steps) && steps < 100;
                  return fits ? "" : "{ns_steps}, but it must be a whole number below 100";
                },
            .method = Method::kOrthogonal};
  }
  static constexpr std::string_view kMatrixMoment = "momentum_buffer";

  float gain, matrix_rate, matrix_shrink;
  bool nesterov;

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): the kernels take the struct as a type.
  void prepare(const Hyperparameters& value, const Step& step) {
    Adam::prepare(
        [&](std::string_view name) {
          if (name == "bias_correction" || name == "decoupled_weight_decay") return 1.0;
          return value(name) * (name == "lr" ? value("adam_lr_factor") : 1);
        },
        step);
    const auto rows = static_cast<double>(step.rows);
    const auto columns = static_cast<double>(step.columns);
    const double adjustment = value("adjust_lr_fn") == 0 ? std::sqrt(std::max(1.0, rows / columns))
                                                         : 0.2 * std::sqrt(std::max(rows, columns));
    const double lr = value("lr") * value("muon_lr_factor");
    gain = 1 - value("momentum");
    matrix_rate = lr * adjustment;
    matrix_shrink = 1 - lr * value("weight_decay");
    nesterov = value("nesterov") != 0;
  }

  /// Advances the momentum, and returns an element of the matrix that is to be orthogonalised.
  template <typename F>
  SHARDRUN_HD F direction(F gradient, F& buffer) const {
    buffer += gain * (gradient - buffer);
    return nesterov ? buffer + gain * (gradient - buffer) : buffer;
  }

  template <typename F>
  SHARDRUN_HD F moved(F weight, F orthogonalised) const {
    return matrix_shrink * weight - matrix_rate * orthogonalised;
  }
};

}  // namespace shardrun::kernels
