#include "runtime/zero/engine.h"

#include <algorithm>
#include <map>
#include <utility>

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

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

void Engine::barrier(Barrier reason) {
  const PlainMode plain;
  // A parameter that was given another storage must be back before the state is read or changed.
  const bool only_reads = reason == Barrier::kRead || reason == Barrier::kSave;
  if (reason != Barrier::kDiscard) {
    for (ParameterStorage& storage : parts_->storages) {
      if (reason == Barrier::kRebuild) storage.check_not_held();
      if (reason != Barrier::kRebuild || !storage.reshaped()) storage.reclaim(/*always=*/!only_reads);
    }
  }
  for (auto& [parameter, hook] : parts_->hooks) hook.renew();
  parts_->context.rounds.barrier(reason);
}

ShardAccess& Engine::shards() { return *parts_->shards; }

bool Engine::frozen(int parameter) const { return parts_->context.layout.frozen(parameter); }

std::vector<std::string> Engine::slots(int parameter) const { return parts_->arrays.slots(parameter); }

const std::vector<std::string>& Engine::moment_names(int parameter) const {
  return parts_->arrays.moments.names(parameter);
}

std::vector<StateRange> Engine::owned_state() const {
  const Context& context = parts_->context;
  std::vector<StateRange> ranges;
  for (int i = 0; i < std::ssize(context.parameters); ++i) {
    const Piece piece = context.layout.piece(i, context.shard);
    if (piece.numel == 0) continue;
    for (std::string& slot : slots(i))
      ranges.push_back({context.parameters[i].name, std::move(slot), piece.begin, piece.numel});
  }
  // Slot by slot, so that each array is read from its start to its end.
  std::ranges::stable_sort(ranges, {}, [](const StateRange& range) {
    return std::pair<bool, std::string_view>(range.slot != kMasterSlot, range.slot);
  });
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
  const auto scale = static_cast<float>(parts_->gradients->scale());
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

void Engine::load_slots(const StateReader& read, std::span<const std::vector<std::string>> slots,
                        const Progress& progress) {
  const PlainMode plain;
  for (const ParameterStorage& storage : parts_->storages) storage.check_not_held();
  parts_->weights->before_update();
  for (int i = 0; i < std::ssize(slots); ++i) {
    const Piece piece = shards().place(i);
    for (const std::string& slot : slots[i]) {
      const at::Tensor values = at::empty({piece.numel}, at::kFloat);
      if (piece.numel > 0) {
        read({parameters()[i].name, slot, piece.begin, piece.numel},
             std::span(values.mutable_data_ptr<float>(), piece.numel));
      }
      shards().store(i, slot, values);
      if (slot == kMasterSlot) parts_->filled[i] = true;
    }
    progress("loading weights", i + 1, std::ssize(slots));
  }
  parts_->arrays.displaced.clear();
  parts_->weights->after_update(/*frozen_too=*/true);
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
      const at::Tensor& like = context.parameters[parameter].tensor;
      copies[parameter] = at::empty(like.sizes(), like.is_complex() ? at::kComplexFloat : at::kFloat);
      flat_parts(copies[parameter]).copy_(full.narrow(0, placement.offset, placement.numel));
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
  const at::Tensor flat = flat_parts(target.tensor.is_complex() ? real.to(at::kComplexFloat) : real);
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
  parts_->announce_scale();
}

}  // namespace shardrun::zero
