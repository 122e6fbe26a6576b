#pragma once

#include <deque>
#include <memory>

#include "runtime/zero/dispatch/managed_storage.h"
#include "runtime/zero/state/full_array.h"
#include "runtime/zero/state/state_arrays.h"

namespace shardrun::zero {

/// Supplies the values of the model's parameters: all the time at stages 0 to 2, and on demand at stage 3.
class Weights {
 public:
  virtual ~Weights() = default;

  /// Whether a parameter that is not pinned may lose its values.
  virtual bool on_demand() const = 0;
  /// The parameter's storage has its values from pin() until the matching unpin().
  virtual void pin(int /*parameter*/, ManagedStorage::Use /*use*/) {}
  virtual void unpin(int /*parameter*/) noexcept {}
  /// Returns the parameter's flat values on this rank, after any gather under way; undefined if it is
  /// evicted.
  virtual at::Tensor local(int parameter) = 0;
  /// See DirectAccess::fetch_rows().
  virtual at::Tensor fetch_rows(int /*parameter*/, std::span<const std::int64_t> /*rows*/) { return {}; }

  /// Every rank makes these three calls together, when a round serves that need; see Note [Rounds].
  virtual void gather(int /*unit*/) {}
  virtual void gather_rows(int /*unit*/) {}
  virtual void end_pass() {}
  /// Every rank calls these around a change of the masters, and with `frozen_too` of the frozen weights.
  virtual void before_update() {}
  virtual void after_update(bool /*frozen_too*/) {}
};

class ParameterStorage;
/// One for each parameter. A deque never moves them, and the tensors' storages point to them.
using ParameterStorages = std::deque<ParameterStorage>;

/// The weights of stages 0 to 2, which every rank keeps whole in the two arrays. Where the optimizer is
/// sharded, the ranks all-gather their shards after each update.
std::unique_ptr<Weights> make_replicated_weights(Context& context, ParameterStorages& storages,
                                                 const StateArrays& arrays, const FullArray& training,
                                                 const FullArray& frozen);

/// The weights of stage 3. When an operator needs a parameter that is evicted, its unit is gathered from the
/// shards in every rank's `arrays`, in the compute type; see Note [Demand paging].
std::unique_ptr<Weights> make_sharded_weights(Context& context, const config::ZeroConfig& config,
                                              ParameterStorages& storages, const StateArrays& arrays);

}  // namespace shardrun::zero
