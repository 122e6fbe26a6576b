#include "shardrun/engine.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <thread>
#include <utility>

#include "library/checkpoints.h"
#include "library/step_reports.h"
#include "runtime/config/resolve.h"
#include "runtime/ops/matmul.h"
#include "runtime/optim/schedule.h"
#include "runtime/optim/update.h"
#include "runtime/zero/dispatch/interceptor.h"
#include "runtime/zero/dispatch/managed_storage.h"
#include "runtime/zero/dispatch/pointer_guard.h"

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

void say(const std::string& line) { fmt::print(stderr, "shardrun: {}\n", line); }

}  // namespace

class Engine::State {
 public:
  State(ModelTensors tensors, const Config& user_config, const std::vector<ParameterGroup>& user_groups)
      : config(user_config),
        groups(settings_of(user_groups, config)),
        group_count(groups.size()),
        accumulation_steps(std::make_shared<std::int64_t>(config.accumulation_steps())),
        model(library::adopt(std::move(tensors), engine_config(), user_groups,
                             /*trains_all=*/user_groups.empty() && !groups.empty(), engine_options())),
        reports(*model.shards) {
    if (join().rank == 0) std::ranges::for_each(config.notes(), say);
    if (!groups.empty()) reports.begin(0, config.resolved());
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { model.shards->abandoned = true; }

  zero::Engine& core() const { return *model.shards->engine; }

  std::int64_t steps() const {
    const zero::Counters counters = core().counters();
    return counters.applied_steps + counters.skipped_steps;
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
  const std::thread::id thread = std::this_thread::get_id();
  std::vector<OptimizerConfig> groups;
  const std::size_t group_count;
  /// Shared with the gradient hooks, which may outlive this.
  const std::shared_ptr<std::int64_t> accumulation_steps;
  /// Calls of step() since the last update.
  std::int64_t micro_steps = 0;
  std::optional<bool> boundary;
  const library::Adopted model;
  library::StepReports reports;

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
        .progress = library::progress(),
        .notify = say};
  }
};

Engine::Engine(ModelTensors model, const Config& config, std::vector<ParameterGroup> groups)
    : state_(std::make_shared<State>(std::move(model), config, std::exchange(groups, {}))) {}

Engine::Engine(Engine&&) noexcept = default;
Engine::~Engine() = default;

Engine::State& Engine::state() const {
  if (!state_ || !state_->model.shards->engine) {
    throw Error("this engine is closed, or a later one has taken its parameters");
  }
  // A guard of the user's around an earlier call may have put back the thread's former keys.
  if (std::this_thread::get_id() == state_->thread) zero::intercept_this_thread();
  return *state_;
}

const Config& Engine::config() const { return state().config; }

at::Tensor Engine::cast(const at::Tensor& input) const {
  const c10::ScalarType dtype = config().dtype();
  return input.to(join().device, input.is_floating_point() ? dtype : input.scalar_type());
}

void Engine::backward(const at::Tensor& loss, bool divide, bool retain_graph) {
  State& self = state();
  self.check_ready("backward()");
  if (loss.defined() && loss.numel() != 1) {
    throw InputError("the loss has the shape {}, but must be one number", c10::str(loss.sizes()));
  }
  if (loss.defined() && !loss.requires_grad()) {
    throw InputError("the loss does not depend on anything that needs a gradient");
  }
  const double weight = divide ? 1.0 / static_cast<double>(*self.accumulation_steps) : 1.0;
  self.reports.add_loss(loss, weight);
  self.reports.enter(Phase::kBackward, steps() + 1);
  self.core().backward(loss, weight, at_boundary(), retain_graph);
  self.reports.enter(Phase::kForward, steps() + 1);
}

void Engine::end_forward() {
  // Below stage 3 there is nothing to gather, and so no reason to wait for the other ranks.
  if (config().stage() == 3) state().core().end_forward();
}

std::optional<StepResult> Engine::step() {
  State& self = state();
  self.check_ready("step()");
  if (!at_boundary()) {
    ++self.micro_steps;
    return std::nullopt;
  }
  if (self.groups.size() != self.group_count) throw InputError("optimizer groups cannot be added or removed");
  const std::vector<OptimizerConfig> settings = scheduled_groups();
  check_groups(settings, self.core().config().optimizer);
  self.reports.enter(Phase::kOptimizer, steps() + 1);
  const zero::StepResult result = self.core().step(settings);
  self.micro_steps = 0;
  self.reports.finish_step(steps(), result, settings.front().learning_rate);
  return StepResult{
      .grad_norm = result.grad_norm, .loss_scale = result.loss_scale, .skipped = result.skipped};
}

void Engine::zero_grad() {
  if (state().micro_steps == 0) state().core().discard_gradient();
}

bool Engine::at_boundary() const {
  return state().boundary.value_or(state().micro_steps + 1 >= *state().accumulation_steps);
}

void Engine::set_boundary(std::optional<bool> boundary) { state().boundary = boundary; }

void Engine::set_accumulation_steps(std::int64_t steps) {
  if (steps < 1) throw InputError("the accumulation steps are {}, but must be at least 1", steps);
  *state().accumulation_steps = steps;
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

std::int64_t Engine::steps() const { return state().steps(); }
std::int64_t Engine::skipped_steps() const { return state().core().counters().skipped_steps; }
double Engine::loss_scale() const { return state().core().counters().loss_scaler.scale; }

std::filesystem::path Engine::save_checkpoint(const std::filesystem::path& folder,
                                              const SaveOptions& options) {
  State& self = state();
  self.check_filled();
  self.reports.enter(Phase::kSaving, steps());
  const std::int64_t global_batch = config().micro_batch() * *self.accumulation_steps * join().size;
  std::filesystem::path saved = library::save(self.model, folder, options, global_batch);
  self.reports.checkpoint(steps());
  return saved;
}

std::optional<LoadedCheckpoint> Engine::load_checkpoint(const std::filesystem::path& path,
                                                        const LoadOptions& options) {
  State& self = state();
  std::optional<LoadedCheckpoint> loaded = library::load(self.model, path, options);
  if (loaded && options.training_state) {
    self.micro_steps = 0;
    self.core().discard_gradient();
    if (!self.groups.empty()) self.reports.begin(steps(), config().resolved());
  }
  return loaded;
}

std::vector<NamedTensor> Engine::full_state_dict(std::optional<int> only_on) {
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
  zero::Engine& core = state().core();
  const int index = state().index_of(parameter);
  const std::vector<std::string> slots = core.slots(index);
  const bool held =
      slot == kGradientSlot ? !core.frozen(index) : std::ranges::find(slots, slot) != slots.end();
  return held ? core.read_whole(std::span(&index, 1), slot, /*wanted=*/true).front() : at::Tensor();
}

void Engine::write(const at::Tensor& parameter, const at::Tensor& values, const std::string& slot) {
  if (slot == kGradientSlot)
    throw InputError("a gradient cannot be set; change it in a hook on the parameter");
  state().core().write_whole(state().index_of(parameter), slot, values);
}

void Engine::close(bool keep_weights) {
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

void guard_this_thread() { zero::check_this_thread(); }

bool is_paged(const at::Tensor& tensor) {
  const zero::ManagedStorage* managed = zero::ManagedStorage::of(tensor);
  return managed != nullptr && managed->evictable();
}

}  // namespace shardrun
