#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/zero/dispatch/managed_storage.h"

namespace shardrun::zero {

/// Puts values behind the model's parameters: all the time (stages 0-2), or on demand (stage 3).
class Weights {
 public:
  virtual ~Weights() = default;

  /// Whether a parameter that is not pinned may lose its values.
  virtual bool on_demand() const = 0;
  virtual void pin(int /*parameter*/, ManagedStorage::Use /*use*/) {}
  virtual void unpin(int /*parameter*/) noexcept {}
  /// The parameter's flat values on this rank, once they have arrived; undefined if it has none.
  virtual at::Tensor local(int parameter) = 0;
  /// See DirectAccess::fetch_rows().
  virtual at::Tensor fetch_rows(int /*parameter*/, std::span<const std::int64_t> /*rows*/) { return {}; }

  /// Every rank makes the calls below together. Three serve a round; see Note [Rounds].
  virtual void gather(int /*unit*/) {}
  virtual void gather_rows(int /*unit*/) {}
  virtual void end_pass() {}
  /// Around a change of the masters, and with `frozen_too` of the frozen weights.
  virtual void before_update() {}
  virtual void after_update(bool /*frozen_too*/) {}
};

}  // namespace shardrun::zero
