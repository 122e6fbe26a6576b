#include "runtime/zero/engine.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <utility>

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

#include "runtime/zero/dispatch/engine_lock.h"
#include "runtime/zero/dispatch/interceptor.h"
#include "runtime/zero/engine_parts.h"
#include "runtime/zero/rounds/plain_mode.h"

namespace shardrun::zero {
namespace {

/// Fills the wanted parameters' places in this rank's slice of a unit, and gathers the slices.
at::Tensor gather_unit(const Context& context, int unit_index, std::span<const int> parameters,
                       const std::function<void(const Piece&, std::span<float>)>& read) {
  const Unit& unit = context.unit(unit_index);
  const at::Tensor shard = at::zeros({context.shard.numel(unit)}, at::kFloat);
  for (const int parameter : parameters) {
    const Piece piece = context.layout.piece(parameter, context.shard);
    if (piece.numel == 0) continue;
    float* first = shard.mutable_data_ptr<float>() + (piece.position - context.shard.begin_in_array(unit));
    read(piece, std::span(first, piece.numel));
  }
  at::Tensor full = at::empty({unit.numel}, context.options(at::kFloat));
  context.collectives.all_gather(shard.to(context.device), full)->wait();
  return full;
}

}  // namespace

c10::ScalarType compute_type(config::Precision precision) {
  if (precision == config::Precision::kFp32) return at::kFloat;
  return precision == config::Precision::kBf16 ? at::kBFloat16 : at::kHalf;
}

Engine::Engine(std::vector<Parameter> parameters, const config::EngineConfig& config,
               comm::Collectives& collectives, c10::Device device, EngineOptions options)
    : own_rounds_(std::make_unique<Rounds>(collectives)),
      parts_(
          std::make_unique<Parts>(std::move(parameters), config, *own_rounds_, device, std::move(options))) {
  if (parts_->weights->on_demand()) intercept_this_thread();
}

Engine::Engine(std::vector<Parameter> parameters, const config::EngineConfig& config, Rounds& rounds,
               c10::Device device, EngineOptions options) {
  {
    const PlainMode plain;
    for (const Parameter& parameter : parameters) intercept_everywhere(parameter.tensor);
    parts_ = std::make_unique<Parts>(std::move(parameters), config, rounds, device, std::move(options));
  }
  intercept_this_thread();
}

Engine::~Engine() = default;

const std::vector<Parameter>& Engine::parameters() const { return parts_->context.parameters; }
const config::EngineConfig& Engine::config() const { return parts_->config; }
void Engine::set_max_grad_norm(double norm) { parts_->config.max_grad_norm = norm; }

void Engine::backward(const at::Tensor& loss, double weight, bool last_of_step, bool retain_graph) {
  Rounds& rounds = parts_->context.rounds.all();
  rounds.set_loss_scale(parts_->scaler.scale());
  const auto over = c10::make_scope_exit([&] { rounds.set_loss_scale(0); });
  for (auto& [parameter, hook] : parts_->hooks) hook.renew();
  parts_->gradients->begin_backward(last_of_step);
  if (loss.defined() && loss.requires_grad()) {
    parts_->in_backward = true;
    const auto done = c10::make_scope_exit([this] { parts_->in_backward = false; });
    const at::Tensor wide = loss.to(at::kFloat);
    const LentEngineLock lent;
    wide.backward(at::full(wide.sizes(), weight * parts_->scaler.scale(), wide.options()), retain_graph);
  }
  parts_->gradients->end_backward();
  parts_->context.rounds.end_pass();
}

void Engine::end_forward() { parts_->context.rounds.end_pass(); }

void Engine::barrier(Barrier reason) {
  const PlainMode plain;
  // A parameter that was given another storage must be back before the state is read or changed.
  const bool only_reads = reason == Barrier::kRead || reason == Barrier::kSave;
  if (reason != Barrier::kDiscard) {
    for (ParameterStorage& storage : parts_->storages) storage.reclaim(/*always=*/!only_reads);
  }
  for (auto& [parameter, hook] : parts_->hooks) hook.renew();
  parts_->context.rounds.barrier(reason);
}

void Engine::give_up(const std::string& symptom, std::span<const std::int64_t> counts) {
  const std::vector<double> squares = parts_->optimizer->gradient_squares(counts);
  // Where every part is finite and only their sum is not, the largest is to blame.
  const auto culprit = std::ranges::max_element(
      squares, {}, [](double x) { return std::isfinite(x) ? x : std::numeric_limits<double>::infinity(); });
  const bool fp16 = config().precision == config::Precision::kFp16;
  throw DivergenceError("{}; the first parameter with a non-finite gradient is {}. Lower the learning rate{}",
                        symptom, parameters()[culprit - squares.begin()].name,
                        fp16 ? ", or train in bf16" : ", and check the weights and the data");
}

void Engine::check_before_step() const {
  for (int i = 0; i < std::ssize(parameters()); ++i) {
    parts_->storages[i].check_not_held();
    if (!parameters()[i].tensor.grad().defined()) continue;
    if (!frozen(i)) {
      throw Error(
          "the parameter {} has a gradient that did not come from the engine's backward(); to change one, "
          "use a hook on the parameter",
          parameters()[i].name);
    }
    throw Error(
        "the parameter {} has a gradient, but was frozen when the engine was made and so has no optimizer "
        "state. Make a new engine, or freeze it only after making one",
        parameters()[i].name);
  }
}

StepResult Engine::step(std::span<const config::OptimizerConfig> groups) {
  const PlainMode plain;
  Parts& parts = *parts_;
  Counters& counters = parts.counters;
  check_before_step();
  parts.context.release_state();
  parts.gradients->flush();
  barrier(Barrier::kStep);
  parts.weights->before_update();

  // One all-reduce tells how many ranks used each parameter, and in its last element the gradient's sum of
  // squares. `counts` numbers each parameter's coming update, or has 0 for one that no rank used.
  std::vector<double> sums(counters.updates.size() + 1);
  for (int i = 0; i < std::ssize(counters.updates); ++i) sums[i] = parts.gradients->used(i) ? 1 : 0;
  sums.back() = parts.gradients->finish();
  parts.context.collectives.all_reduce(std::span(sums), comm::Reduction::kSum);
  std::vector<std::int64_t> counts(counters.updates.size());
  for (std::size_t i = 0; i < counts.size(); ++i) counts[i] = sums[i] > 0 ? counters.updates[i] + 1 : 0;

  // Every rank now has the same norm, and so makes the same choice between skipping and updating.
  const double loss_scale = parts.scaler.scale();
  const double scale = parts.gradient_scale();
  const double norm = std::sqrt(sums.back()) / scale;
  const bool skipped = !std::isfinite(norm);
  if (!parts.scaler.update(skipped)) {
    give_up(fmt::format("gradients overflow even at the smallest loss scale, {}", loss_scale), counts);
  }
  if (skipped) {
    ++counters.skipped_steps;
    if (++counters.skipped_in_a_row >= parts.config.max_skipped_steps) {
      give_up(fmt::format("{} steps in a row were skipped", counters.skipped_in_a_row), counts);
    }
  } else {
    const double limit = parts.config.max_grad_norm;
    const double clip = limit > 0 ? std::min(1.0, limit / (norm + 1e-6)) : 1.0;
    parts.optimizer->update(groups, counts, static_cast<float>(clip / scale));
    parts.weights->after_update(/*frozen_too=*/false);
    for (std::size_t i = 0; i < counts.size(); ++i) counters.updates[i] += counts[i] > 0 ? 1 : 0;
    ++counters.applied_steps;
    counters.skipped_in_a_row = 0;
  }
  parts.gradients->reset();
  return {.grad_norm = norm, .loss_scale = loss_scale, .skipped = skipped};
}

void Engine::discard_gradient() {
  Gradients& gradients = *parts_->gradients;
  if (gradients.empty()) return;
  const PlainMode plain;
  gradients.flush();
  barrier(Barrier::kDiscard);
  gradients.finish();
  gradients.reset();
}

bool Engine::frozen(int parameter) const { return parts_->context.layout.frozen(parameter); }

std::vector<std::string> Engine::slots(int parameter) const { return parts_->arrays.slots(parameter); }

std::vector<StateRange> Engine::owned_state() const {
  const Context& context = parts_->context;
  std::vector<std::string> all_slots = parts_->arrays.moment_names;
  all_slots.insert(all_slots.begin(), kMasterSlot);
  std::vector<StateRange> ranges;
  for (const std::string& slot : all_slots) {
    for (int i = 0; i < std::ssize(context.parameters); ++i) {
      const Piece piece = context.layout.piece(i, context.shard);
      if (piece.numel == 0 || (slot != kMasterSlot && context.layout.frozen(i))) continue;
      ranges.push_back({context.parameters[i].name, slot, piece.begin, piece.numel});
    }
  }
  return ranges;
}

void Engine::read_state(const StateRange& range, std::span<float> out) const {
  parts_->arrays.read(parts_->index_of.at(range.parameter), range.slot, range.begin, out.first(range.numel));
}

void Engine::before_state_changes(std::function<void()> release) {
  parts_->context.release_state = std::move(release);
}

void Engine::read_gradient(const StateRange& range, std::span<float> out) {
  parts_->gradients->finish();
  const int unit = parts_->context.layout.unit_of(parts_->index_of.at(range.parameter));
  if (!parts_->gradients->reduced(unit)) {
    std::ranges::fill(out, 0.0F);
    return;
  }
  read_state({range.parameter, kGradientSlot, range.begin, range.numel}, out);
  const auto scale = static_cast<float>(parts_->gradient_scale());
  for (float& value : out) value /= scale;
}

void Engine::load_state(const StateReader& read, bool with_moments, const Progress& progress) {
  const PlainMode plain;
  for (const ParameterStorage& storage : parts_->storages) storage.check_not_held();
  parts_->context.release_state();
  parts_->weights->before_update();
  parts_->arrays.load(read, with_moments, progress);
  parts_->weights->after_update(/*frozen_too=*/true);
  parts_->filled.assign(parts_->filled.size(), true);
}

std::vector<at::Tensor> Engine::read_whole(std::span<const int> parameters, const std::string& slot,
                                           bool wanted) {
  const PlainMode plain;
  const Context& context = parts_->context;
  if (slot == kGradientSlot) parts_->gradients->flush();
  barrier(Barrier::kRead);

  const auto read = [&](const Piece& piece, std::span<float> out) {
    const StateRange range{context.parameters[piece.parameter].name, slot, piece.begin, piece.numel};
    slot == kGradientSlot ? read_gradient(range, out) : read_state(range, out);
  };
  std::map<int, std::vector<int>> by_unit;
  for (const int parameter : parameters) by_unit[context.layout.unit_of(parameter)].push_back(parameter);
  std::map<int, at::Tensor> copies;
  for (const auto& [unit, members] : by_unit) {
    const at::Tensor full = gather_unit(context, unit, members, read);
    for (const int parameter : wanted ? members : std::vector<int>()) {
      const Placement& placement = context.layout.placements()[parameter];
      copies[parameter] = at::empty(context.parameters[parameter].tensor.sizes(), at::kFloat);
      copies[parameter].view(-1).copy_(full.narrow(0, placement.offset, placement.numel));
    }
  }
  std::vector<at::Tensor> result(parameters.size());
  std::ranges::transform(parameters, result.begin(), [&](int parameter) { return copies[parameter]; });
  return result;
}

void Engine::write_whole(int parameter, const std::string& slot, const at::Tensor& values) {
  const Parameter& target = parameters()[parameter];
  if (values.sizes() != target.tensor.sizes()) {
    throw InputError("the parameter {} has the shape {}, not {}", target.name,
                     c10::str(target.tensor.sizes()), c10::str(values.sizes()));
  }
  // The values may be those of a sharded parameter.
  const at::Tensor real = ManagedStorage::of(values) != nullptr ? values.detach().clone() : values;
  const PlainMode plain;
  parts_->storages[parameter].check_not_held();
  parts_->storages[parameter].reclaim(/*always=*/true);
  parts_->context.rounds.barrier(Barrier::kWrite);
  const at::Tensor flat = real.detach().contiguous().view(-1);
  parts_->apply(parameter, slot,
                {.values = values_of_rank_zero(flat, parts_->context.collectives, parts_->context.device)});
}

std::optional<int> Engine::find_unfilled() const {
  for (int i = 0; i < std::ssize(parameters()); ++i) {
    if (!parts_->filled[i] && parameters()[i].tensor.numel() > 0) return i;
  }
  return std::nullopt;
}

void Engine::hold(int parameter) { parts_->storages[parameter].hold(); }

void Engine::release(std::span<const int> parameters, bool keep_changes) {
  for (const int parameter : parameters) parts_->storages[parameter].release(keep_changes);
  for (const int parameter : parameters) parts_->storages[parameter].publish();
}

void Engine::hand_over() {
  if (!parts_->weights->on_demand()) return;
  for (ParameterStorage& storage : parts_->storages) storage.hand_over(storage.copy());
}

Counters Engine::counters() const {
  Counters counters = parts_->counters;
  counters.loss_scaler = parts_->scaler.state();
  return counters;
}

void Engine::restore(const Counters& counters) {
  TORCH_CHECK(counters.updates.size() == parts_->counters.updates.size(),
              "the counters are of another model");
  parts_->counters = counters;
  parts_->scaler.restore(counters.loss_scaler);
}

}  // namespace shardrun::zero
