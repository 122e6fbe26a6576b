#pragma once

#include <memory>
#include <span>
#include <vector>

#include <ATen/core/Tensor.h>

#include "runtime/zero/state/changes.h"
#include "runtime/zero/state/context.h"
#include "runtime/zero/weights/weights.h"

namespace shardrun::zero {

/// The parameters' storages, and all that the user's code may do to them.
class ParameterStorages {
 public:
  explicit ParameterStorages(Context& context);
  ParameterStorages(const ParameterStorages&) = delete;
  ParameterStorages& operator=(const ParameterStorages&) = delete;
  /// A parameter that was not handed over is left with no values.
  ~ParameterStorages();

  void connect(Weights& weights) { weights_ = &weights; }
  void offer(int parameter, DirectAccess& access);

  /// Says where the parameter's values are; null while it is released.
  void point(int parameter, void* data) noexcept;
  /// Makes the parameter an ordinary tensor again, which keeps `values` alive.
  void hand_over(int parameter, const at::Tensor& values);
  /// A flat copy. It serves rounds.
  at::Tensor copy(int parameter);

  /// Between these, the parameter has a copy to itself, which pointers may read and write. Holds nest.
  void hold(int parameter);
  void release(std::span<const int> parameters, bool keep_changes);
  /// Throws if it is held, which would hide a change of the weights from it.
  void check_not_held(int parameter) const;

  /// Brings back a parameter that was given another storage, and keeps its new values. Unless `always`,
  /// it is an Error if somebody still has the old storage, and so may mean to put it back.
  void reclaim(int parameter, bool always);

  /// What this rank has changed in the parameter and not yet published, if anything.
  Change take_change(int parameter);

 private:
  class Storage;

  Context& context_;
  Weights* weights_ = nullptr;
  std::vector<std::unique_ptr<Storage>> storages_;
};

}  // namespace shardrun::zero
