#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <unordered_map>

#include "runtime/zero/engine.h"
#include "runtime/zero/gradients/gradient_hook.h"
#include "runtime/zero/gradients/gradients.h"
#include "runtime/zero/shard_access.h"
#include "runtime/zero/state/sharded_optimizer.h"
#include "runtime/zero/weights/parameter_storage.h"

namespace shardrun::zero {

/// Builds and connects the parts of one engine. The ZeRO stage decides here which Weights and Gradients it
/// gets, so Engine's methods never ask for the stage.
struct Engine::Parts {
  /// Checks the parameters. Throws InputError.
  Parts(std::vector<Parameter> parameters, config::EngineConfig engine_config, Rounds& rounds,
        c10::Device device, EngineOptions engine_options);
  ~Parts();

  /// Tells the Gradients of the loss scale.
  void announce_scale() const { gradients->set_scale(scaler.scale() * options.divisor); }
  void index_parameters();
  void hook_parameters();
  /// Changes a parameter wherever this rank has any of it. Every rank makes the same changes.
  void apply(int parameter, const std::string& slot, const Change& change);

  config::EngineConfig config;
  EngineOptions options;
  Context context;
  optim::LossScaler scaler;
  Counters counters;
  std::unordered_map<std::string, int> index_of;
  /// Whether each parameter has been loaded or written yet.
  std::vector<bool> filled;
  std::vector<std::unique_ptr<offload::StateArray>> owned_arrays;
  StateArrays arrays;
  ParameterStorages storages;
  std::unique_ptr<Weights> weights;
  std::unique_ptr<Gradients> gradients;
  std::optional<ShardedOptimizer> optimizer;
  std::optional<ShardAccess> shards;
  /// By parameter, for those that need a gradient or have room for one.
  std::map<int, GradientHook> hooks;
  /// Whether a backward pass of this engine is running, and the loss scale of that pass or else the last.
  bool in_backward = false;
  double pass_scale = 1;
  /// The engines that this one's backward() has reached. Before its first pass, any may be.
  std::optional<std::set<const Engine*>> others_reached;
  /// Whether StepOptions::update is running.
  bool in_step = false;
  /// By parameter: whether any rank had a gradient when the norm was last measured.
  std::vector<bool> with_gradient;

 private:
  class ParameterAccess;

  Context make_context(std::vector<Parameter> parameters, Rounds& rounds, c10::Device device);
  void make_state();
  void take_gradient(int parameter, const at::Tensor& gradient);
  void serve_write(int parameter);

  std::list<ParameterAccess> access_;
};

}  // namespace shardrun::zero
