#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "library/automatic_saves.h"
#include "shardrun/binding.h"

namespace shardrun {

/// All that an Engine keeps around the sharded engine itself.
class Engine::State {
 public:
  State(ModelTensors tensors, const Config& user_config, const std::vector<ParameterGroup>& user_groups);
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { model.shards->abandoned = true; }

  zero::Engine& core() const { return *model.shards->engine; }
  int index_of(const at::Tensor& parameter) const;
  std::vector<int> indices_of(const std::vector<at::Tensor>& parameters) const;
  void check_ready(const char* call) const;
  void check_filled() const;

  /// Counts a backward pass, and its part of the step's loss.
  void note_backward(const at::Tensor& part, double weight);
  zero::StepResult update(const std::vector<OptimizerConfig>& settings, const UpdateOptions& options);
  void rebuild(ModelTensors tensors, const std::vector<ParameterGroup>& user_groups);
  std::optional<LoadedCheckpoint> load(const std::filesystem::path& path, const LoadOptions& options);

  const Config config;
  std::vector<OptimizerConfig> groups;
  std::size_t group_count;
  /// Shared with the gradient hooks, which may outlive this.
  const std::shared_ptr<std::int64_t> accumulation_steps;
  /// Calls of step() since the last update.
  std::int64_t micro_steps = 0;
  std::optional<bool> boundary;
  library::Adopted model;
  library::AutomaticSaves saves{model};
  std::function<SaveOptions()> state_source = [] { return SaveOptions(); };
  /// This rank's part of the step's loss so far, on the device.
  at::Tensor loss;

 private:
  /// Makes this the engine whose steps are the job's.
  void begin_training() const;
  config::EngineConfig engine_config() const;
  zero::EngineOptions engine_options() const;
};

namespace library {

/// The engines that a backward pass may give gradients, in the order of their creation.
std::vector<zero::Engine*> training_engines();

}  // namespace library
}  // namespace shardrun
