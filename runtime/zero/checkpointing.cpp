#include "runtime/zero/checkpointing.h"

#include <algorithm>
#include <map>
#include <set>

namespace shardrun::zero {

checkpoint::Manifest manifest_of(const Engine& engine) {
  const Counters counters = engine.counters();
  checkpoint::Manifest manifest{.applied_steps = counters.applied_steps,
                                .skipped_steps = counters.skipped_steps,
                                .skipped_in_a_row = counters.skipped_in_a_row};
  if (engine.config().precision == config::Precision::kFp16) {
    const optim::LossScaler::State& state = counters.loss_scaler;
    manifest.loss_scale = {.scale = state.scale, .credit = state.credit, .clean_steps = state.clean_steps};
  }
  for (int i = 0; i < std::ssize(engine.parameters()); ++i) {
    const Parameter& parameter = engine.parameters()[i];
    manifest.tensors.push_back({.parameter = {parameter.name, parameter.shape()},
                                .slots = engine.slots(i),
                                .updates = counters.updates[i]});
  }
  return manifest;
}

void restore(Engine& engine, const checkpoint::Reader& checkpoint, const Progress& progress,
             const StateReader& others) {
  std::set<std::string> saved;
  std::set<std::string> without_moments;
  for (const checkpoint::TensorRecord& tensor : checkpoint.manifest().tensors) {
    saved.insert(tensor.parameter.name);
    if (tensor.slots.size() == 1) without_moments.insert(tensor.parameter.name);
  }
  engine.load_state(
      [&](const StateRange& range, std::span<float> out) {
        if (range.slot != kMasterSlot && without_moments.contains(range.parameter)) {
          std::ranges::fill(out, 0.0F);
        } else if (others && !saved.contains(range.parameter)) {
          others(range, out);
        } else {
          checkpoint.read(range, out);
        }
      },
      /*with_moments=*/true, progress);
  restore_counters(engine, checkpoint.manifest());
}

void restore_counters(Engine& engine, const checkpoint::Manifest& manifest) {
  // The engine's own loss scale stays if the checkpoint was not trained in fp16.
  Counters counters{.applied_steps = manifest.applied_steps,
                    .skipped_steps = manifest.skipped_steps,
                    .skipped_in_a_row = manifest.skipped_in_a_row,
                    .loss_scaler = engine.counters().loss_scaler};
  if (const auto& saved = manifest.loss_scale) {
    counters.loss_scaler = {
        .scale = saved->scale, .credit = saved->credit, .clean_steps = saved->clean_steps};
  }
  std::map<std::string, std::int64_t> updates;
  for (const checkpoint::TensorRecord& tensor : manifest.tensors)
    updates[tensor.parameter.name] = tensor.updates;
  for (const Parameter& parameter : engine.parameters()) counters.updates.push_back(updates[parameter.name]);
  engine.restore(counters);
}

}  // namespace shardrun::zero
