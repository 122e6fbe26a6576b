#include "shardrun/engine.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <utility>

#include <c10/util/ScopeExit.h>

#include "library/engine_state.h"
#include "runtime/config/resolve.h"
#include "runtime/optim/schedule.h"
#include "runtime/zero/dispatch/engine_lock.h"
#include "runtime/zero/dispatch/interceptor.h"
#include "runtime/zero/dispatch/managed_storage.h"
#include "runtime/zero/dispatch/pointer_guard.h"
#include "runtime/zero/shard_access.h"
#include "shardrun/init_shards.h"

namespace shardrun {

using worker::Phase;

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
  self.note_backward(loss, weight);
  const std::int64_t step = self.model.steps() + 1;
  self.model.enter(Phase::kBackward, step);
  const auto resume = c10::make_scope_exit([&] { self.model.enter(Phase::kForward, step); });
  std::vector<zero::Engine*> others = library::training_engines();
  std::erase(others, &self.core());
  self.core().backward(loss, weight, at_boundary(), retain_graph, others);
  if (self.boundary.value_or(false)) self.core().shards().wait_for_passes();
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
  const std::int64_t applied = state().core().counters().applied_steps - state().model.shards->schedule_start;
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
