#include "shardrun/engine.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <utility>

#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

#include "library/automatic_saves.h"
#include "runtime/config/resolve.h"
#include "runtime/ops/matmul.h"
#include "runtime/optim/schedule.h"
#include "runtime/optim/update.h"
#include "runtime/zero/dispatch/engine_lock.h"
#include "runtime/zero/dispatch/interceptor.h"
#include "runtime/zero/dispatch/managed_storage.h"
#include "runtime/zero/dispatch/pointer_guard.h"
#include "shardrun/binding.h"
#include "shardrun/init_shards.h"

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

class Engine::State {
 public:
  State(ModelTensors tensors, const Config& user_config, const std::vector<ParameterGroup>& user_groups)
      : config(user_config),
        groups(settings_of(user_groups, config)),
        group_count(groups.size()),
        accumulation_steps(std::make_shared<std::int64_t>(config.accumulation_steps())),
        model(library::adopt(std::move(tensors), engine_config(), user_groups,
                             /*trains_all=*/user_groups.empty() && !groups.empty(), engine_options())) {
    std::ranges::for_each(config.notes(), library::process().notify);
    saves.global_batch = config.micro_batch() * *accumulation_steps * join().size;
    if (!groups.empty()) begin_training();
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { model.shards->abandoned = true; }

  zero::Engine& core() const { return *model.shards->engine; }

  /// Makes this the engine whose steps are the job's.
  void begin_training() const {
    library::Process& all = library::process();
    if (all.reporter != model.shards.get()) all.training.clear();
    all.reporter = model.shards.get();
    const config::DeepSpeedConfig& resolved = config.resolved();
    protocol::RunSummary summary{.global_batch = resolved.batch.global,
                                 .zero_stage = resolved.engine.zero.stage,
                                 .precision = resolved.engine.precision};
    for (const zero::Parameter& parameter : core().parameters())
      summary.parameters += parameter.tensor.numel();
    all.begin_training({.finished_steps = model.steps(),
                        .summary = summary,
                        .tensorboard_dir = resolved.tensorboard_dir,
                        .steps_per_print = resolved.steps_per_print});
    saves.report_obstacle();
    model.enter(Phase::kForward, model.steps() + 1);
  }

  zero::StepResult update(const std::vector<OptimizerConfig>& settings) {
    library::Process& all = library::process();
    // A newer engine may have an optimizer and never use it, as a teacher does.
    if (all.reporter != model.shards.get() && !all.training.contains(all.reporter)) begin_training();
    const std::int64_t step = model.steps() + 1;
    model.enter(Phase::kOptimizer, step);
    const auto resume = c10::make_scope_exit([&] { model.enter(Phase::kForward, model.steps() + 1); });
    const worker::PendingLoss pending(loss.defined() ? std::exchange(loss, {}) : at::zeros({}, at::kFloat),
                                      1.0 / join().size);
    const zero::StepResult result = core().step(settings);
    micro_steps = 0;
    const auto took = std::chrono::steady_clock::now() - all.step_began;
    if (all.reporter == model.shards.get()) {
      all.end_step({.step = step, .learning_rate = settings.front().learning_rate}, pending, result);
      all.begin_step();
    }
    saves.agree(took);
    return result;
  }

  std::optional<LoadedCheckpoint> load(const std::filesystem::path& path, const LoadOptions& options) {
    std::optional<LoadedCheckpoint> loaded = saves.load(path, options);
    if (loaded && options.training_state) {
      micro_steps = 0;
      loss.reset();
      core().discard_gradient();
      if (!groups.empty()) begin_training();
    }
    return loaded;
  }

  int index_of(const at::Tensor& parameter) const {
    const auto found = model.shards->by_tensor.find(parameter.unsafeGetTensorImpl());
    if (found == model.shards->by_tensor.end())
      throw InputError("that tensor is not one of this engine's parameters");
    return found->second;
  }

  void check_ready(const char* call) const {
    if (groups.empty()) {
      throw InputError("{} needs an optimizer; give one, or add an optimizer block to the configuration",
                       call);
    }
    check_filled();
  }

  void check_filled() const {
    if (const std::optional<int> unfilled = core().find_unfilled()) {
      throw InputError("the parameter {} was never given values", core().parameters()[*unfilled].name);
    }
  }

  const Config config;
  std::vector<OptimizerConfig> groups;
  const std::size_t group_count;
  /// Shared with the gradient hooks, which may outlive this.
  const std::shared_ptr<std::int64_t> accumulation_steps;
  /// Calls of step() since the last update.
  std::int64_t micro_steps = 0;
  std::optional<bool> boundary;
  const library::Adopted model;
  library::AutomaticSaves saves{model};
  std::function<SaveOptions()> state_source = [] { return SaveOptions(); };
  /// This rank's part of the step's loss so far, on the device.
  at::Tensor loss;

 private:
  config::EngineConfig engine_config() const {
    ops::require_matmuls(join().device, config.dtype());
    config::EngineConfig result = config.resolved().engine;
    result.optimizer = widest(groups);
    check_groups(groups, result.optimizer);
    return result;
  }

  zero::EngineOptions engine_options() const {
    const bool scales = config.dtype() == at::kHalf;
    return {
        .divisor = static_cast<double>(join().size),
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
};

Engine::Engine(ModelTensors model, const Config& config, std::vector<ParameterGroup> groups) {
  const zero::EngineCall call;
  state_ = std::make_shared<State>(std::move(model), config, std::exchange(groups, {}));
}

Engine::Engine(Engine&&) noexcept = default;
Engine::~Engine() = default;

Engine::State& Engine::state() const {
  if (!state_ || !state_->model.shards->engine) {
    throw Error("this engine is closed, or a later one has taken its parameters");
  }
  // The thread may be new, or a guard of the user's around an earlier call may have put back its former keys.
  zero::intercept_this_thread();
  return *state_;
}

const Config& Engine::config() const { return state().config; }

at::Tensor Engine::cast(const at::Tensor& input) const {
  const c10::ScalarType dtype = config().dtype();
  return input.to(join().device, input.is_floating_point() ? dtype : input.scalar_type());
}

void Engine::backward(const at::Tensor& loss, bool divide, bool retain_graph) {
  const zero::EngineCall call;
  State& self = state();
  self.check_ready("backward()");
  if (loss.defined() && loss.numel() != 1) {
    throw InputError("the loss has the shape {}, but must be one number", c10::str(loss.sizes()));
  }
  if (loss.defined() && !loss.requires_grad()) {
    throw InputError("the loss does not depend on anything that needs a gradient");
  }
  const double weight = divide ? 1.0 / static_cast<double>(*self.accumulation_steps) : 1.0;
  self.saves.note_backward();
  if (loss.defined() && library::process().control.has_coordinator()) {
    const at::Tensor part = loss.detach().to(at::kFloat).sum().mul(weight);
    self.loss = self.loss.defined() ? self.loss.add(part) : part;
  }
  const std::int64_t step = self.model.steps() + 1;
  self.model.enter(Phase::kBackward, step);
  const auto resume = c10::make_scope_exit([&] { self.model.enter(Phase::kForward, step); });
  self.core().backward(loss, weight, at_boundary(), retain_graph);
}

void Engine::end_forward() {
  const zero::EngineCall call;
  // Below stage 3 there is nothing to gather, and so no reason to wait for the other ranks.
  if (config().stage() == 3) state().core().end_forward();
}

std::optional<StepResult> Engine::step() {
  const zero::EngineCall call;
  const std::optional<StepResult> result = Binding::update(*this);
  if (result && Binding::end_step(*this, state().state_source)) std::exit(kStoppedExitCode);
  return result;
}

std::optional<StepResult> Binding::update(Engine& engine) {
  Engine::State& self = engine.state();
  self.check_ready("step()");
  if (!engine.at_boundary()) {
    ++self.micro_steps;
    return std::nullopt;
  }
  if (self.groups.size() != self.group_count) throw InputError("optimizer groups cannot be added or removed");
  const std::vector<OptimizerConfig> settings = engine.scheduled_groups();
  check_groups(settings, self.core().config().optimizer);
  const zero::StepResult result = self.update(settings);
  return StepResult{
      .grad_norm = result.grad_norm, .loss_scale = result.loss_scale, .skipped = result.skipped};
}

bool Binding::end_step(Engine& engine, const std::function<SaveOptions()>& source) {
  return engine.state().saves.serve(source);
}

void Binding::declare_state(Engine& engine, bool registered) {
  engine.state().saves.declare_state(registered);
}

void Engine::register_state(std::function<SaveOptions()> source) {
  state().state_source = std::move(source);
  Binding::declare_state(*this, /*registered=*/true);
}

bool Engine::should_save() const { return state().saves.tell_program().save(); }
bool Engine::should_stop() const { return state().saves.tell_program().stop; }

void Engine::zero_grad() {
  const zero::EngineCall call;
  if (state().micro_steps == 0) state().core().discard_gradient();
}

bool Engine::at_boundary() const {
  return state().boundary.value_or(state().micro_steps + 1 >= *state().accumulation_steps);
}

void Engine::set_boundary(std::optional<bool> boundary) { state().boundary = boundary; }

void Engine::set_accumulation_steps(std::int64_t steps) {
  if (steps < 1) throw InputError("the accumulation steps are {}, but must be at least 1", steps);
  *state().accumulation_steps = steps;
  state().saves.global_batch = config().micro_batch() * steps * join().size;
}

void Engine::set_max_grad_norm(double norm) {
  if (!(norm >= 0)) throw InputError("the gradient's largest norm is {}, but must be at least 0", norm);
  state().core().set_max_grad_norm(norm);
}

std::vector<OptimizerConfig>& Engine::groups() { return state().groups; }

std::vector<OptimizerConfig> Engine::scheduled_groups() const {
  std::vector<OptimizerConfig> settings = state().groups;
  if (!config().has_scheduler()) return settings;
  const std::int64_t applied = state().core().counters().applied_steps;
  for (OptimizerConfig& group : settings)
    group = optim::scheduled(group, config().resolved().schedule, applied);
  return settings;
}

std::int64_t Engine::steps() const {
  if (const auto folder = Binding::recovery_point(*this, true)) {
    const zero::EngineCall call;
    state().load(*folder, {.automatic_folder = ""});
  }
  return state().model.steps();
}

std::optional<std::filesystem::path> Binding::recovery_point(const Engine& engine, bool before_first_batch) {
  return engine.state().groups.empty() ? std::nullopt
                                       : engine.state().saves.recovery_point(before_first_batch);
}

std::int64_t Binding::steps(const Engine& engine) { return engine.state().model.steps(); }
std::int64_t Engine::skipped_steps() const { return state().core().counters().skipped_steps; }
double Engine::loss_scale() const { return state().core().counters().loss_scaler.scale; }

std::filesystem::path Engine::save_checkpoint(const std::filesystem::path& folder,
                                              const SaveOptions& options) {
  const zero::EngineCall call;
  state().check_filled();
  return state().saves.save(folder, options);
}

std::optional<LoadedCheckpoint> Engine::load_checkpoint(const std::filesystem::path& path,
                                                        const LoadOptions& options) {
  const zero::EngineCall call;
  return state().load(path, options);
}

std::vector<NamedTensor> Engine::full_state_dict(std::optional<int> only_on) {
  const zero::EngineCall call;
  const State& self = state();
  const bool wanted = only_on.value_or(join().rank) == join().rank;
  const std::vector<NamedTensor> buffers = self.model.buffers();
  std::vector<int> all(self.core().parameters().size());
  std::iota(all.begin(), all.end(), 0);
  const std::vector<at::Tensor> masters = self.core().read_whole(all, kMasterSlot, wanted);
  library::check_same_everywhere(library::describe(buffers), "buffers");

  std::vector<NamedTensor> result;
  result.reserve(self.model.names.size() + buffers.size());
  for (const auto& [name, index] : self.model.names) result.push_back({name, masters[index]});
  for (const auto& [name, tensor] : buffers) {
    const at::Tensor values = library::copy_of_rank_zero(tensor);
    const bool narrow = c10::isReducedFloatingType(values.scalar_type());
    result.push_back({name, narrow ? values.to(at::kFloat) : values.clone()});
  }
  return wanted ? result : std::vector<NamedTensor>();
}

at::Tensor Engine::read(const at::Tensor& parameter, const std::string& slot) {
  const zero::EngineCall call;
  zero::Engine& core = state().core();
  const int index = state().index_of(parameter);
  const std::vector<std::string> slots = core.slots(index);
  const bool held =
      slot == kGradientSlot ? !core.frozen(index) : std::ranges::find(slots, slot) != slots.end();
  return held ? core.read_whole(std::span(&index, 1), slot, /*wanted=*/true).front() : at::Tensor();
}

void Engine::write(const at::Tensor& parameter, const at::Tensor& values, const std::string& slot) {
  const zero::EngineCall call;
  if (slot == kGradientSlot)
    throw InputError("a gradient cannot be set; change it in a hook on the parameter");
  state().saves.note_write();
  state().core().write_whole(state().index_of(parameter), slot, values);
}

void Engine::close(bool keep_weights) {
  const zero::EngineCall call;
  if (!state_ || !state_->model.shards->engine) return;
  state_->core().barrier(zero::Barrier::kClose);
  // Ranks may differ in what they keep, so all must serve the gathers.
  std::int64_t keeps = keep_weights ? 1 : 0;
  library::process().collectives->all_reduce(std::span(&keeps, 1), comm::Reduction::kMax);
  library::free_shards(*state_->model.shards, keeps != 0);
}

at::Tensor placeholder(at::IntArrayRef sizes, c10::ScalarType dtype, c10::Device device) {
  return zero::placeholder(sizes, dtype, device);
}

void guard_this_thread() { zero::intercept_this_thread(); }

bool is_paged(const at::Tensor& tensor) {
  std::optional<zero::EngineLock> lock;
  if (zero::is_intercepted_everywhere(tensor)) lock.emplace();
  const zero::ManagedStorage* managed = zero::ManagedStorage::of(tensor);
  return managed != nullptr && managed->evictable() && !init_shards::contains(tensor);
}

}  // namespace shardrun
