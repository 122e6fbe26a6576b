#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/zero/dispatch/managed_storage.h"

namespace shardrun::zero {

/// Supplies the values of the model's parameters: all the time at stages 0 to 2 (replicated_weights.h), and
/// on demand at stage 3 (sharded_weights.h).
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

}  // namespace shardrun::zero
