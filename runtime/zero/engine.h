#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "runtime/base/progress.h"
#include "runtime/base/state.h"
#include "runtime/config/engine_config.h"
#include "runtime/optim/loss_scaler.h"
#include "runtime/zero/parameter.h"

namespace shardrun::comm {
class Collectives;
}

namespace shardrun::zero {

/// What continuing a run needs besides the arrays. The same on every rank.
struct Counters {
  std::int64_t applied_steps = 0;
  std::int64_t skipped_steps = 0;
  std::int64_t skipped_in_a_row = 0;
  optim::LossScaler::State loss_scaler;
  /// By parameter, in the order they were given.
  std::vector<std::int64_t> updates;
};

struct StepResult {
  /// Unscaled, before clipping; not finite in a skipped step.
  double grad_norm = 0;
  /// The scale that this step's gradients had.
  double loss_scale = 1;
  bool skipped = false;
};

c10::ScalarType compute_type(config::Precision precision);

/// Trains any set of parameters at any ZeRO stage. It never sees the model, only its tensors.
///
/// A pass is whatever a rank computes, or nothing, followed by backward() or end_forward(). Every rank
/// makes the same number of passes, and uses the collectives itself only between them. Create, use and
/// destroy the engine on one thread.
class Engine {
 public:
  /// The parameters are best given in the order of their first use.
  Engine(std::vector<Parameter> parameters, const config::EngineConfig& config,
         comm::Collectives& collectives, c10::Device device);
  ~Engine();

  /// Adds the gradient of `weight` x `loss` to the step's, which is the sum over ranks and passes. A
  /// rank without data gives an undefined loss.
  void backward(const at::Tensor& loss, double weight, bool last_of_step);
  /// Ends a pass that has no backward.
  void end_forward();
  /// Clips and applies the gradient, with each group's settings. A parameter that no rank used is left
  /// alone. A non-finite step is skipped on all ranks, and an Error once that looks hopeless.
  StepResult step(std::span<const config::OptimizerConfig> groups);

  /// The masters and moments that this rank saves. Over all ranks, they cover each element once.
  std::vector<StateRange> owned_state() const;
  /// Any part of an owned range. Safe from another thread, except during step() and load_state().
  void read_state(const StateRange& range, std::span<float> out) const;
  /// The unscaled gradient over any part of an owned range, between a step's last pass and step().
  void read_gradient(const StateRange& range, std::span<float> out);
  /// Pulls this rank's masters, and its moments too if `with_moments`. Every rank calls it.
  void load_state(const StateReader& read, bool with_moments, const Progress& progress);

  Counters counters() const;
  void restore(const Counters& counters);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace shardrun::zero
