// How an Engine goes on with other parameters.

#include <algorithm>
#include <map>
#include <utility>

#include "runtime/optim/update.h"
#include "runtime/zero/dispatch/interceptor.h"
#include "runtime/zero/engine_parts.h"
#include "runtime/zero/rounds/plain_mode.h"
#include "runtime/zero/state/piece_gather.h"

namespace shardrun::zero {
namespace {

constexpr int kNew = -1;

/// For each of the new parameters, its index among the old.
std::vector<int> find_origins(const std::vector<Parameter>& parameters, const ParameterStorages& old) {
  std::map<const ManagedStorage*, int> index_of;
  for (const ParameterStorage& storage : old) index_of.emplace(&storage, index_of.size());
  std::vector<int> origins;
  for (const Parameter& parameter : parameters) {
    const auto found = index_of.find(ManagedStorage::of(parameter.tensor));
    origins.push_back(found != index_of.end() ? found->second : kNew);
  }
  return origins;
}

/// This rank's pieces of one parameter, on the host, by slot.
using Pieces = std::map<std::string, at::Tensor>;

}  // namespace

bool Engine::release_reshaped() {
  bool any = false;
  for (int i = 0; i < std::ssize(parts_->storages); ++i) {
    if (!parts_->storages[i].reshaped()) continue;
    parts_->hooks.erase(i);
    any = true;
  }
  return any;
}

void Engine::rebuild(std::vector<Parameter> parameters, const config::OptimizerConfig& optimizer) {
  const PlainMode plain;
  const std::vector<int> origins = find_origins(parameters, parts_->storages);
  bool same_shards = parameters.size() == parts_->storages.size() &&
                     optim::moment_names(optimizer) == optim::moment_names(config().optimizer);
  for (int i = 0; i < std::ssize(parameters); ++i) {
    if (origins[i] != kNew && !frozen(origins[i])) parameters[i].has_state = true;
    same_shards = same_shards && origins[i] == i && parameters[i].frozen() == frozen(i);
  }
  if (same_shards) {
    parts_->hook_parameters();
    // The storages refer to the elements, which must therefore stay where they are.
    std::ranges::move(parameters, parts_->context.parameters.begin());
    return parts_->index_parameters();
  }

  parts_->context.release_state();
  for (int i = 0; i < std::ssize(parts_->storages); ++i) {
    ParameterStorage& storage = parts_->storages[i];
    if (std::ranges::find(origins, i) == origins.end()) storage.hand_over(storage.copy());
  }
  shards().begin_edit(0, 0);
  const std::vector<bool> with_gradient = parts_->gradients->settle();
  std::vector<Pieces> pieces(parameters.size());
  Counters carried = counters();
  const std::vector<std::int64_t> updates = std::exchange(carried.updates, {});
  std::vector<bool> filled;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const int origin = origins[i];
    carried.updates.push_back(origin != kNew ? updates[origin] : 0);
    filled.push_back(origin != kNew && parts_->filled[origin]);
    if (origin == kNew) continue;
    std::vector<std::string> names = slots(origin);
    if (with_gradient[origin]) names.emplace_back(kGradientSlot);
    for (const std::string& slot : names)
      pieces[i][slot] = parts_->arrays.piece(origin, slot).to(at::kCPU, at::kFloat, false, /*copy=*/true);
  }

  // The old shards go first, since the device may have no room for both.
  const Layout layout = parts_->context.layout;
  config::EngineConfig config = parts_->config;
  config.optimizer = optimizer;
  const EngineOptions options = parts_->options;
  const std::function<void()> release_state = parts_->context.release_state;
  const double pass_scale = parts_->pass_scale;
  const c10::Device device = parts_->context.device;
  Rounds& rounds = parts_->context.rounds.all();
  rounds.collectives().drain();
  parts_.reset();
  for (const Parameter& parameter : parameters) intercept_everywhere(parameter.tensor);
  parts_ = std::make_unique<Parts>(std::move(parameters), config, rounds, device, options);
  parts_->context.release_state = release_state;
  parts_->pass_scale = pass_scale;
  parts_->filled = std::move(filled);
  restore(carried);

  shards().begin_edit(0, 0);
  for (int i = 0; i < std::ssize(pieces); ++i) {
    const Piece place = shards().place(i);
    for (const auto& [slot, piece] : std::exchange(pieces[i], {})) {
      const at::Tensor whole = gather_pieces(parts_->context, layout, origins[i], piece);
      shards().store(i, slot, whole.narrow(0, place.begin, place.numel).clone());
    }
  }
  parts_->weights->after_update(/*frozen_too=*/true);
}

}  // namespace shardrun::zero
