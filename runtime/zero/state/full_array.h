#pragma once

#include <vector>

#include "runtime/offload/state_array.h"
#include "runtime/zero/state/context.h"

namespace shardrun::zero {

/// Holds whole units end to end on the device, for the state that stages 0 to 2 replicate: either all units
/// that train, or all frozen ones. As a StateArray it shows only the share that this rank owns, so the
/// optimizer can update it in place. A range must then stay inside one unit.
class FullArray final : public offload::StateArray {
 public:
  FullArray(const Context& context, at::ScalarType dtype, bool frozen);

  at::Tensor parameter(int parameter) const;
  at::Tensor unit(int unit) const;
  /// This rank's slice of a unit.
  at::Tensor shard(int unit) const;
  const std::vector<int>& units() const { return units_; }

  c10::Device device() const override { return context_.device; }
  void prefetch(offload::Range /*range*/) override {}
  at::Tensor load(offload::Range range) override;
  void store(offload::Range /*range*/, const at::Tensor& /*values*/) override {}

 private:
  const Context& context_;
  std::vector<int> units_;
  at::Tensor flat_;
};

}  // namespace shardrun::zero
