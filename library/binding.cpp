#include "shardrun/binding.h"

#include <algorithm>
#include <utility>

#include "library/engine_state.h"
#include "runtime/zero/shard_access.h"

namespace shardrun {

std::optional<StepResult> Binding::update(Engine& engine, const UpdateOptions& options) {
  Engine::State& self = engine.state();
  self.check_ready("step()");
  if (!engine.at_boundary()) {
    ++self.micro_steps;
    return std::nullopt;
  }
  const zero::StepResult result = self.update(engine.scheduled_groups(), options);
  return StepResult{
      .grad_norm = result.grad_norm, .loss_scale = result.loss_scale, .skipped = result.skipped};
}

bool Binding::end_step(Engine& engine, const std::function<SaveOptions()>& source) {
  return engine.state().saves.serve(source);
}

void Binding::declare_state(Engine& engine, bool registered) {
  engine.state().saves.declare_state(registered);
}

void Binding::rebuild(Engine& engine, ModelTensors model, const std::vector<ParameterGroup>& groups) {
  engine.state().rebuild(std::move(model), groups);
}

void Binding::plain_backward(bool scaled, const std::function<void(double scale)>& run) {
  zero::Engine::plain_backward(library::training_engines(), scaled, run);
}

bool Binding::count_plain_backward(Engine& engine, const at::Tensor& loss) {
  Engine::State& self = engine.state();
  if (!self.core().reached()) return false;
  self.note_backward(loss, 1);
  return true;
}

std::optional<std::filesystem::path> Binding::recovery_point(const Engine& engine, bool before_first_batch) {
  return engine.state().groups.empty() ? std::nullopt
                                       : engine.state().saves.recovery_point(before_first_batch);
}

std::int64_t Binding::steps(const Engine& engine) { return engine.state().model.steps(); }

void Binding::delegate_saves(Engine& engine) {
  engine.state().model.shards->saves_delegated = true;
  engine.state().saves.tell_program();
}

bool DelegatedSaves::is_requested() { return library::process().policy->wanted().requested; }
bool DelegatedSaves::is_overdue() { return library::process().policy->wanted().overdue; }
bool DelegatedSaves::is_stopping() { return library::process().policy->wanted().stop; }

void DelegatedSaves::begin_save(std::int64_t step) {
  library::process().control.enter(worker::Phase::kSaving, step);
}

void DelegatedSaves::end_save(std::int64_t step) {
  library::process().control.enter(worker::Phase::kForward, step + 1);
}

void DelegatedSaves::report(std::int64_t step, const std::filesystem::path& checkpoint) {
  library::process().note_checkpoint(step, checkpoint);
}

void DelegatedSaves::stop() { library::note_stop_served(); }

void DelegatedSaves::remove_after_success(const std::filesystem::path& path) {
  library::process().saves.until_success.push_back(path);
}

std::optional<std::string> DelegatedSaves::last_checkpoint() {
  const worker::Control& control = library::process().control;
  return control.has_coordinator() ? std::optional(control.assignment().checkpoint) : std::nullopt;
}

bool ParameterShards::release_reshaped() const { return core().release_reshaped(); }

bool ParameterShards::frozen(const at::Tensor& parameter) const { return core().frozen(index_of(parameter)); }

std::vector<std::string> ParameterShards::slots(const at::Tensor& parameter) const {
  return core().slots(index_of(parameter));
}

std::vector<std::int64_t> ParameterShards::updates(const std::vector<at::Tensor>& parameters) const {
  const std::vector<std::int64_t> all = core().counters().updates;
  std::vector<std::int64_t> counts(parameters.size());
  std::ranges::transform(parameters, counts.begin(),
                         [&](const at::Tensor& tensor) { return all[index_of(tensor)]; });
  return counts;
}

void ParameterShards::set_updates(const at::Tensor& parameter, std::int64_t count) const {
  zero::Counters counters = core().counters();
  counters.updates[index_of(parameter)] = count;
  core().restore(counters);
}

bool ParameterShards::has_gradient(const at::Tensor& parameter) const {
  return core().shards().has_gradient(index_of(parameter));
}

double ParameterShards::gradient_norm(const at::Tensor& parameter, double order) const {
  return core().shards().gradient_norm(index_of(parameter), order);
}

at::Tensor ParameterShards::gather(const at::Tensor& parameter, const std::string& slot) const {
  return core().shards().gather(index_of(parameter), slot);
}

void ParameterShards::wait_for_passes() const { core().shards().wait_for_passes(); }

bool ParameterShards::begin_edit(std::int64_t subject, std::int64_t values) const {
  return core().shards().begin_edit(subject, values);
}

std::pair<std::int64_t, std::int64_t> ParameterShards::place(const at::Tensor& parameter) const {
  const zero::Piece piece = core().shards().place(index_of(parameter));
  return {piece.begin, piece.begin + piece.numel};
}

at::Tensor ParameterShards::piece(const at::Tensor& parameter, const std::string& slot) const {
  return core().shards().piece(index_of(parameter), slot);
}

void ParameterShards::store(const at::Tensor& parameter, const std::string& slot,
                            const at::Tensor& values) const {
  core().shards().store(index_of(parameter), slot, values);
}

void ParameterShards::remove(const at::Tensor& parameter, const std::string& slot) const {
  core().shards().remove(index_of(parameter), slot);
}

void ParameterShards::assign(const at::Tensor& parameter, const std::string& slot,
                             const at::Tensor& values) const {
  core().shards().assign(index_of(parameter), slot, values);
}

void ParameterShards::drop_gradients(const std::vector<at::Tensor>& parameters) const {
  core().shards().drop_gradients(engine_.state().indices_of(parameters));
}

at::Tensor ParameterShards::gather_pieces(const at::Tensor& parameter, const at::Tensor& piece) const {
  return core().shards().gather(index_of(parameter), piece);
}

double ParameterShards::prepare_update(const std::vector<at::Tensor>& parameters) const {
  return core().prepare_update(engine_.state().indices_of(parameters));
}

void ParameterShards::publish_update() const { core().publish_update(); }

zero::Engine& ParameterShards::core() const { return engine_.state().core(); }
int ParameterShards::index_of(const at::Tensor& parameter) const {
  return engine_.state().index_of(parameter);
}

}  // namespace shardrun
