#pragma once

#include <algorithm>
#include <vector>

#include "runtime/offload/state_array.h"
#include "runtime/zero/state/context.h"

namespace shardrun::zero {

/// Holds whole units end to end on the device, for the state that stages 0 to 2 replicate: either all units
/// that train, or all frozen ones. As a StateArray it shows only the share that this rank owns, so the
/// optimizer can update it in place. A range must then stay inside one unit.
class FullArray final : public offload::StateArray {
 public:
  FullArray(const Context& context, at::ScalarType dtype, bool frozen) : context_(context) {
    const Layout& layout = context.layout;
    for (int unit = 0; unit < layout.unit_count(); ++unit) {
      if (layout.units()[unit].frozen == frozen) units_.push_back(unit);
    }
    const std::int64_t numel = frozen ? layout.frozen_numel() : layout.numel();
    flat_ = offload::in_memory(numel, dtype, context.device)->load({0, numel});
  }

  at::Tensor parameter(int parameter) const {
    const Placement& placement = context_.layout.placements()[parameter];
    return unit(placement.unit).narrow(0, placement.offset, placement.numel);
  }

  at::Tensor unit(int unit) const {
    const Unit& extent = context_.unit(unit);
    return flat_.narrow(0, extent.offset, extent.numel);
  }

  /// This rank's slice of a unit.
  at::Tensor shard(int unit) const {
    const Unit& extent = context_.unit(unit);
    return flat_.narrow(0, extent.offset + context_.shard.begin_in_unit(extent),
                        context_.shard.numel(extent));
  }

  const std::vector<int>& units() const { return units_; }

  c10::Device device() const override { return context_.device; }
  void prefetch(offload::Range /*range*/) override {}
  at::Tensor load(offload::Range range) override {
    const Share owned = context_.owned;
    const std::vector<Unit>& all = context_.layout.units();
    const Unit& extent = all[*std::prev(std::ranges::upper_bound(
        units_, range.begin, {}, [&](int unit) { return owned.begin_in_array(all[unit]); }))];
    const std::int64_t inside = range.begin - owned.begin_in_array(extent);
    return flat_.narrow(0, extent.offset + owned.begin_in_unit(extent) + inside, range.numel);
  }

  void store(offload::Range /*range*/, const at::Tensor& /*values*/) override {}

 private:
  const Context& context_;
  std::vector<int> units_;
  at::Tensor flat_;
};

}  // namespace shardrun::zero
