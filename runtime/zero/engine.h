#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "runtime/base/error.h"
#include "runtime/base/progress.h"
#include "runtime/base/state.h"
#include "runtime/config/engine_config.h"
#include "runtime/optim/loss_scaler.h"
#include "runtime/zero/rounds/rounds.h"
#include "runtime/zero/state/parameter.h"

namespace shardrun::zero {

class ShardAccess;

// Note [One step]
// This is a step at stage 3. The parameters are grouped into units, and between steps a rank has only its
// shard of each (state/layout.h). Ranks agree on each gather and reduction in a round (rounds/rounds.h).
//   1. Forward. The model runs as usual. Before each operator, dispatch/interceptor.cpp pins the parameters
//      among its arguments. If a unit is not at hand, weights/sharded_weights.cpp all-gathers it from the
//      shards. weights/residency.h chooses which units to prefetch at that moment, and which to evict.
//   2. Backward. backward() runs autograd, whose operators gather evicted units in the same way. A hook moves
//      each gradient into its unit's bucket, and a full bucket is reduce-scattered onto the owners' fp32 sums
//      while autograd goes on (gradients/gradients.h). Steps 1 and 2 repeat for each micro-batch.
//   3. Update. step() waits at a barrier, drops the gathered units, and finds the gradient's norm with one
//      all-reduce. state/sharded_optimizer.h then updates this rank's shard of the fp32 masters. Nothing is
//      sent afterwards, since the next forward pass gathers the new values.
// The lower stages differ only in the Weights and Gradients that engine_parts.cpp chooses.

/// What a checkpoint must hold besides the masters and moments. It is the same on every rank.
struct Counters {
  std::int64_t applied_steps = 0;
  std::int64_t skipped_steps = 0;
  std::int64_t skipped_in_a_row = 0;
  optim::LossScaler::State loss_scaler;
  /// How many times each parameter has been updated, in the order that they were given.
  std::vector<std::int64_t> updates;
};

struct StepResult {
  /// Unscaled, before clipping; not finite in a skipped step.
  double grad_norm = 0;
  /// The scale that this step's gradients had.
  double loss_scale = 1;
  bool skipped = false;
};

struct StepOptions {
  /// Updates the masters in place of the engine's optimizer, by way of prepare_update() and shards(). It
  /// returns the gradient's norm, and must change nothing if that is not finite.
  std::function<double()> update;
  /// The parameters whose gradients the step does not clear.
  std::vector<int> keep_gradients;
};

/// Gradients that stay non-finite. All ranks throw it in the same step.
class DivergenceError : public Error {
 public:
  using Error::Error;
};

c10::ScalarType compute_type(config::Precision precision);

struct EngineOptions {
  /// The step's gradient is the sum over ranks and passes, divided by this.
  double divisor = 1;
  /// Whether a rank may read the gradient alone between two passes. Below stage 2 that takes a round in each.
  bool has_readers = false;
  /// Called for a gradient that comes in no pass of this engine. It may throw.
  std::function<void(const std::string& parameter)> on_plain_backward;
  /// These report on slow or degraded allocation of the state.
  Progress progress = ignore_progress;
  Notify notify = [](const std::string& /*line*/) {};
};

/// Trains any set of parameters at any ZeRO stage; see Note [One step]. It sees the model's tensors, never
/// the model. Where other threads may use it, call it under an EngineCall; see Note [Threads].
///
/// A pass is whatever a rank computes, which may be nothing, followed by backward() or end_forward(). The
/// caller may use the Collectives itself after a barrier, or after a pass if all ranks have made equally
/// many.
class Engine {
 public:
  /// The parameters are best given in the order of their first use.
  Engine(std::vector<Parameter> parameters, const config::EngineConfig& config,
         comm::Collectives& collectives, c10::Device device, EngineOptions options = {});
  /// For a process whose engines share `rounds`. All ranks create it, and destroy it, between the same two
  /// rounds.
  Engine(std::vector<Parameter> parameters, const config::EngineConfig& config, Rounds& rounds,
         c10::Device device, EngineOptions options);
  ~Engine();

  const std::vector<Parameter>& parameters() const;
  const config::EngineConfig& config() const;
  void set_max_grad_norm(double norm);

  /// Adds the gradient of `weight` x `loss` to the step's, which is the sum over ranks and passes. A
  /// rank without data gives an undefined loss. The loss may depend on the `others`' parameters too.
  void backward(const at::Tensor& loss, double weight, bool last_of_step, bool retain_graph = false,
                std::span<Engine* const> others = {});
  /// Makes a pass of the program's own call of autograd, for whichever of the engines it reaches. `run` must
  /// multiply the loss by the scale that it is given, which is 1 unless `scaled`.
  static void plain_backward(std::span<Engine* const> engines, bool scaled,
                             const std::function<void(double scale)>& run);
  /// Whether the latest backward pass gave any of the parameters a gradient on this rank.
  bool reached() const;
  /// Ends a pass that has no backward.
  void end_forward();
  /// Clips the gradient and updates the parameters, each with the settings of its group. It is a barrier. A
  /// parameter that no rank used is left alone. All ranks skip a step whose gradient is not finite, and throw
  /// DivergenceError when a smaller loss scale cannot help or too many are skipped in a row.
  StepResult step(std::span<const config::OptimizerConfig> groups, const StepOptions& options = {});
  /// These two go around an update that the program makes through shards(), and every rank calls them. The
  /// first is a barrier, and returns the norm of the parameters' gradient. Within step() it clips that too.
  double prepare_update(std::span<const int> parameters);
  void publish_update();
  /// Drops the step's gradient. It is a barrier if there is any.
  void discard_gradient();

  /// Blocks until every rank has called it for the same reason, and serves their gathers and reductions
  /// meanwhile. The masters then hold every write that any rank has made to a parameter.
  void barrier(Barrier reason);

  /// Goes on with other parameters or groups, and with the moments that `optimizer` needs. Every rank calls
  /// it, after barrier(kRebuild). A parameter that stays keeps all its state, one that goes is left whole,
  /// and a new one is unfilled. If the shards have to be cut anew, the state passes through the host's
  /// memory.
  void rebuild(std::vector<Parameter> parameters, const config::OptimizerConfig& optimizer);
  /// Lets go of the gradient of each parameter that the program has given another shape, since autograd would
  /// go on expecting the old one. Returns whether there is any.
  bool release_reshaped();
  /// Takes the gradients, by parameter, that the latest pass left outside the engine. Every rank calls it.
  void add_gradients(std::span<const at::Tensor> gradients);

  ShardAccess& shards();
  bool frozen(int parameter) const;
  /// Names the parameter's kinds of state: the master, and then the optimizer's.
  std::vector<std::string> slots(int parameter) const;
  /// Names the moments that the engine's optimizer keeps for the parameter, or would if it were not frozen.
  const std::vector<std::string>& moment_names(int parameter) const;
  /// Lists the masters and moments that this rank saves. Over all ranks, they cover each element once.
  std::vector<StateRange> owned_state() const;
  /// Reads any part of an owned range. Another thread may call it, except during step() and load_state().
  void read_state(const StateRange& range, std::span<float> out) const;
  /// Has `release` called before each change of the masters or moments, so that a checkpoint that is being
  /// written from them can take a copy.
  void before_state_changes(std::function<void()> release);
  /// Reads the unscaled gradient over any part of an owned range, between a step's last pass and step().
  void read_gradient(const StateRange& range, std::span<float> out);
  /// Fills this rank's masters from `read`, and its moments too if `with_moments`. Every rank calls it.
  void load_state(const StateReader& read, bool with_moments, const Progress& progress);

  /// Fills the given slots of each parameter from `read`. Every rank calls it.
  void load_slots(const StateReader& read, std::span<const std::vector<std::string>> slots,
                  const Progress& progress);

  /// Gathers one slot of each parameter into a whole fp32 tensor on the host. It is a barrier. A rank that
  /// passes false for `wanted` only contributes its shards, and gets undefined tensors.
  std::vector<at::Tensor> read_whole(std::span<const int> parameters, const std::string& slot, bool wanted);
  /// Sets one slot of a parameter to rank 0's `values`. It is a barrier.
  void write_whole(int parameter, const std::string& slot, const at::Tensor& values);
  /// A parameter that has not been loaded or written, if there is one.
  std::optional<int> find_unfilled() const;

  /// These implement GatheredParameters. Between them, the parameters are whole on this rank, and raw
  /// pointers may read and write them.
  void hold(int parameter);
  void release(std::span<const int> parameters, bool keep_changes);

  /// Leaves every parameter whole, as an ordinary tensor. Only a barrier and destruction may follow.
  void hand_over();

  Counters counters() const;
  void restore(const Counters& counters);

 private:
  struct Parts;

  static void run_backward(std::span<Engine* const> engines, const Engine* owner, bool last_of_step,
                           double scale, const std::function<void()>& run);
  void check_before_step() const;
  double measure_gradient(const std::vector<bool>& chosen);
  void count_step(bool skipped);
  [[noreturn]] void give_up(const std::string& symptom);

  std::unique_ptr<Rounds> own_rounds_;
  std::unique_ptr<Parts> parts_;
};

}  // namespace shardrun::zero
