#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>

#include "runtime/zero/engine.h"
#include "runtime/zero/gradients/gradient_hook.h"
#include "runtime/zero/gradients/gradients.h"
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

  /// What the gradient sums must be divided by.
  double gradient_scale() const { return scaler.scale() * options.divisor; }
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
  /// By parameter, for those that need a gradient.
  std::map<int, GradientHook> hooks;
  /// Whether backward() is running.
  bool in_backward = false;

 private:
  class ParameterAccess;

  Context make_context(std::vector<Parameter> parameters, Rounds& rounds, c10::Device device);
  void make_state();
  void take_gradient(int parameter, const at::Tensor& gradient);
  void serve_write(int parameter);

  std::list<ParameterAccess> access_;
};

}  // namespace shardrun::zero
