#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "runtime/base/progress.h"
#include "runtime/base/state.h"
#include "runtime/config/engine_config.h"
#include "runtime/optim/loss_scaler.h"
#include "runtime/zero/rounds/rounds.h"
#include "runtime/zero/state/parameter.h"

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

struct EngineOptions {
  /// The step's gradient is the sum over ranks and passes, divided by this.
  double divisor = 1;
  /// Called for a gradient that comes from no engine's backward(). It may throw.
  std::function<void(const std::string& parameter)> on_plain_backward;
  /// For setting up the state.
  Progress progress = ignore_progress;
  Notify notify = [](const std::string& /*line*/) {};
};

/// Trains any set of parameters at any ZeRO stage. It never sees the model, only its tensors.
///
/// A pass is whatever a rank computes, or nothing, followed by backward() or end_forward(). Ranks may use
/// the collectives themselves after a barrier, or after a pass if all have made equally many. Use the
/// engine on the thread that created it.
class Engine {
 public:
  /// The parameters are best given in the order of their first use.
  Engine(std::vector<Parameter> parameters, const config::EngineConfig& config,
         comm::Collectives& collectives, c10::Device device, EngineOptions options = {});
  /// One of several in a process. All ranks create it, and destroy it, between the same two rounds.
  Engine(std::vector<Parameter> parameters, const config::EngineConfig& config, Rounds& rounds,
         c10::Device device, EngineOptions options);
  ~Engine();

  const std::vector<Parameter>& parameters() const;
  const config::EngineConfig& config() const;
  void set_max_grad_norm(double norm);

  /// Adds the gradient of `weight` x `loss` to the step's, which is the sum over ranks and passes. A
  /// rank without data gives an undefined loss.
  void backward(const at::Tensor& loss, double weight, bool last_of_step, bool retain_graph = false);
  /// Ends a pass that has no backward.
  void end_forward();
  /// Clips and applies the gradient, with each group's settings. A parameter that no rank used is left
  /// alone. A non-finite step is skipped on all ranks, and an Error once that looks hopeless.
  StepResult step(std::span<const config::OptimizerConfig> groups);
  /// Drops the step's gradient. It is a barrier if there is any.
  void discard_gradient();

  /// Returns when every rank has come with the same call, and the state holds all their writes.
  void barrier(Barrier reason);

  bool frozen(int parameter) const;
  /// The master first, and then the moments unless the parameter is frozen.
  std::vector<std::string> slots(int parameter) const;
  /// The masters and moments that this rank saves. Over all ranks, they cover each element once.
  std::vector<StateRange> owned_state() const;
  /// Any part of an owned range. Safe from another thread, except during step() and load_state().
  void read_state(const StateRange& range, std::span<float> out) const;
  /// The unscaled gradient over any part of an owned range, between a step's last pass and step().
  void read_gradient(const StateRange& range, std::span<float> out);
  /// Pulls this rank's masters, and its moments too if `with_moments`. Every rank calls it.
  void load_state(const StateReader& read, bool with_moments, const Progress& progress);

  /// Barriers. The first gives whole fp32 copies on the host, unless `wanted` is false on this rank.
  std::vector<at::Tensor> read_whole(std::span<const int> parameters, const std::string& slot, bool wanted);
  /// Takes rank 0's values.
  void write_whole(int parameter, const std::string& slot, const at::Tensor& values);
  /// A parameter that has not been loaded or written, if there is one.
  std::optional<int> find_unfilled() const;

  /// Between these, the parameters are whole on this rank, and pointers may read and write them.
  void hold(int parameter);
  void release(std::span<const int> parameters, bool keep_changes);

  /// Leaves every parameter whole, as an ordinary tensor. Only a barrier and destruction may follow.
  void hand_over();

  Counters counters() const;
  void restore(const Counters& counters);

 private:
  struct Parts;

  void check_before_step() const;
  [[noreturn]] void give_up(const std::string& symptom, std::span<const std::int64_t> counts);

  std::unique_ptr<Rounds> own_rounds_;
  std::unique_ptr<Parts> parts_;
};

}  // namespace shardrun::zero
