#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "runtime/base/progress.h"
#include "runtime/base/state.h"
#include "runtime/config/engine_config.h"
#include "runtime/optim/loss_scaler.h"

namespace shardrun::comm {
class Collectives;
}

namespace shardrun::zero {

struct Parameter {
  std::string name;
  /// A leaf of the compute type, on the engine's device. The engine takes over its storage.
  at::Tensor tensor;
  /// Indexes the settings given to Engine::step.
  int group = 0;
};

/// What continuing a run needs besides the arrays. The same on every rank.
struct Counters {
  std::int64_t applied_steps = 0;
  std::int64_t skipped_steps = 0;
  std::int64_t skipped_in_a_row = 0;
  optim::LossScaler::State loss_scaler;
  /// By parameter, in the order they were given.
  std::vector<std::int64_t> updates;
};

class Engine {
 public:
  /// The masters and moments that this rank saves. Over all ranks, they cover each element once.
  std::vector<StateRange> owned_state() const;
  /// Any part of an owned range. Safe from another thread, except during step() and load_state().
  void read_state(const StateRange& range, std::span<float> out) const;
  /// Pulls this rank's masters, and its moments too if `with_moments`. Every rank calls it.
  void load_state(const StateReader& read, bool with_moments, const Progress& progress);

  Counters counters() const;
  void restore(const Counters& counters);
};

}  // namespace shardrun::zero
