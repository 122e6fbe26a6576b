#pragma once

#include <vector>

#include "runtime/offload/state_array.h"
#include "runtime/zero/state/context.h"

namespace shardrun::zero {

/// All the units that train, or all the frozen ones, end to end on the device. As a StateArray it shows the
/// owned share alone, and a range must stay inside one unit.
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
  at::Tensor blank(offload::Range range) override { return load(range); }
  void store(offload::Range /*range*/, const at::Tensor& /*values*/) override {}
  void flush() override {}

 private:
  const Context& context_;
  std::vector<int> units_;
  at::Tensor flat_;
};

}  // namespace shardrun::zero
