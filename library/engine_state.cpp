#include "library/engine_state.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

#include "runtime/config/resolve.h"
#include "runtime/ops/matmul.h"
#include "runtime/optim/update.h"

namespace shardrun {
namespace {

using worker::Phase;

std::vector<OptimizerConfig> settings_of(const std::vector<ParameterGroup>& groups, const Config& config) {
  std::vector<OptimizerConfig> settings(groups.size());
  std::ranges::transform(groups, settings.begin(), &ParameterGroup::optimizer);
  if (groups.empty() && config.optimizer()) settings.push_back(*config.optimizer());
  return settings;
}

/// The settings that decide which moments are kept: those of the group that needs most.
OptimizerConfig widest(const std::vector<OptimizerConfig>& groups) {
  if (groups.empty()) return {.kind = OptimizerKind::kSgd};
  return std::ranges::max(groups, {}, [](const auto& group) { return optim::moment_names(group).size(); });
}

void check_groups(const std::vector<OptimizerConfig>& groups, const OptimizerConfig& kept) {
  for (const OptimizerConfig& group : groups) {
    if (group.kind != kept.kind) throw InputError("all optimizer groups must keep one kind of optimizer");
    if (optim::moment_names(group).size() > optim::moment_names(kept).size()) {
      throw InputError("an optimizer group now has a momentum, but none had when the engine was made");
    }
    if (!std::isfinite(group.learning_rate) || group.learning_rate < 0) {
      throw InputError("an optimizer group's learning rate is {}; it must be at least 0",
                       group.learning_rate);
    }
  }
}

}  // namespace

Engine::State::State(ModelTensors tensors, const Config& user_config,
                     const std::vector<ParameterGroup>& user_groups)
    : config(user_config),
      groups(settings_of(user_groups, config)),
      group_count(groups.size()),
      accumulation_steps(std::make_shared<std::int64_t>(config.accumulation_steps())),
      model(library::adopt(std::move(tensors), engine_config(), user_groups,
                           /*trains_all=*/user_groups.empty() && !groups.empty(), engine_options())) {
  std::ranges::for_each(config.notes(), library::process().notify);
  saves.global_batch = config.micro_batch() * *accumulation_steps * join().size;
  model.shards->trains = !groups.empty();
  if (!groups.empty()) begin_training();
}

void Engine::State::begin_training() const {
  library::Process& all = library::process();
  if (all.reporter != model.shards.get()) all.training.clear();
  all.reporter = model.shards.get();
  const config::DeepSpeedConfig& resolved = config.resolved();
  protocol::RunSummary summary{.global_batch = resolved.batch.global,
                               .zero_stage = resolved.engine.zero.stage,
                               .precision = resolved.engine.precision};
  for (const zero::Parameter& parameter : core().parameters()) summary.parameters += parameter.tensor.numel();
  all.begin_training({.finished_steps = model.steps(),
                      .summary = summary,
                      .tensorboard_dir = resolved.tensorboard_dir,
                      .steps_per_print = resolved.steps_per_print});
  saves.report_obstacle();
  model.enter(Phase::kForward, model.steps() + 1);
}

zero::StepResult Engine::State::update(const std::vector<OptimizerConfig>& settings,
                                       const UpdateOptions& options) {
  if (groups.size() != group_count) throw InputError("optimizer groups cannot be added or removed");
  check_groups(settings, core().config().optimizer);
  library::Process& all = library::process();
  // A newer engine may have an optimizer and never use it, as a teacher does.
  if (all.reporter != model.shards.get() && !all.training.contains(all.reporter)) begin_training();
  const std::int64_t step = model.steps() + 1;
  model.enter(Phase::kOptimizer, step);
  const auto resume = c10::make_scope_exit([&] { model.enter(Phase::kForward, model.steps() + 1); });
  // The program's optimizer may make the step's passes itself, through a closure.
  std::optional<worker::PendingLoss> pending;
  const auto take_loss = [&] {
    pending.emplace(loss.defined() ? std::exchange(loss, {}) : at::zeros({}, at::kFloat), 1.0 / join().size);
  };
  if (loss.defined()) take_loss();
  const zero::StepResult result =
      core().step(settings, {.update = options.update, .keep_gradients = indices_of(options.keep_gradients)});
  if (!pending) take_loss();
  loss.reset();
  micro_steps = 0;
  const auto took = std::chrono::steady_clock::now() - all.step_began;
  if (all.reporter == model.shards.get()) {
    all.end_step({.step = step, .learning_rate = settings.front().learning_rate}, *pending, result);
    all.begin_step();
  }
  saves.agree(took);
  return result;
}

std::optional<LoadedCheckpoint> Engine::State::load(const std::filesystem::path& path,
                                                    const LoadOptions& options) {
  std::optional<LoadedCheckpoint> loaded = saves.load(path, options);
  if (loaded && options.training_state) {
    micro_steps = 0;
    loss.reset();
    core().discard_gradient();
    if (!groups.empty()) begin_training();
  }
  return loaded;
}

int Engine::State::index_of(const at::Tensor& parameter) const {
  const auto found = model.shards->by_tensor.find(parameter.unsafeGetTensorImpl());
  if (found == model.shards->by_tensor.end())
    throw InputError("that tensor is not one of this engine's parameters");
  return found->second;
}

void Engine::State::check_ready(const char* call) const {
  if (groups.empty()) {
    throw InputError("{} needs an optimizer; give one, or add an optimizer block to the configuration", call);
  }
  check_filled();
}

void Engine::State::check_filled() const {
  if (const std::optional<int> unfilled = core().find_unfilled()) {
    throw InputError("the parameter {} was never given values", core().parameters()[*unfilled].name);
  }
}

config::EngineConfig Engine::State::engine_config() const {
  ops::require_matmuls(join().device, config.dtype());
  config::EngineConfig result = config.resolved().engine;
  result.optimizer = widest(groups);
  check_groups(groups, result.optimizer);
  return result;
}

zero::EngineOptions Engine::State::engine_options() const {
  const bool scales = config.dtype() == at::kHalf;
  return {.divisor = static_cast<double>(join().size),
          .has_readers = true,
          .on_plain_backward =
              [scales, steps = std::weak_ptr(accumulation_steps)](const std::string& name) {
                const auto alive = steps.lock();
                if (!alive)
                  throw Error("the parameter {} belongs to an engine that was dropped without close()", name);
                if (!scales && *alive == 1) return;
                throw Error("a plain backward() reached the parameter {}; call the engine's, which {}", name,
                            scales ? "scales the loss for fp16" : "divides by the accumulation steps");
              },
          .progress = library::process().progress,
          .notify = library::process().notify};
}

std::vector<int> Engine::State::indices_of(const std::vector<at::Tensor>& parameters) const {
  std::vector<int> indices(parameters.size());
  std::ranges::transform(parameters, indices.begin(),
                         [&](const at::Tensor& tensor) { return index_of(tensor); });
  return indices;
}

void Engine::State::note_backward(const at::Tensor& part, double weight) {
  saves.note_backward();
  if (!part.defined() || !library::process().control.has_coordinator()) return;
  const at::Tensor weighted = part.detach().to(at::kFloat).sum().mul(weight);
  loss = loss.defined() ? loss.add(weighted) : weighted;
}

void Engine::State::rebuild(ModelTensors tensors, const std::vector<ParameterGroup>& user_groups) {
  std::vector<OptimizerConfig> settings = user_groups.empty() ? groups : settings_of(user_groups, config);
  std::vector<OptimizerConfig> with_present = settings;
  with_present.push_back(core().config().optimizer);
  const OptimizerConfig kept = widest(with_present);
  check_groups(settings, kept);
  library::readopt(model, std::move(tensors), user_groups, kept);
  groups = std::move(settings);
  group_count = groups.size();
}

std::vector<zero::Engine*> library::training_engines() {
  std::vector<zero::Engine*> engines;
  for (const std::shared_ptr<Shards>& shards : process().shards) {
    if (shards->trains && !shards->abandoned) engines.push_back(shards->engine.get());
  }
  return engines;
}

}  // namespace shardrun
