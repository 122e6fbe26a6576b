#include "runtime/zero/state/full_array.h"

#include <algorithm>

namespace shardrun::zero {

FullArray::FullArray(const Context& context, at::ScalarType dtype, bool frozen) : context_(context) {
  const Layout& layout = context.layout;
  for (int unit = 0; unit < layout.unit_count(); ++unit) {
    if (layout.units()[unit].frozen == frozen) units_.push_back(unit);
  }
  const std::int64_t numel = frozen ? layout.frozen_numel() : layout.numel();
  flat_ = offload::in_memory(numel, dtype, context.device)->load({0, numel});
}

at::Tensor FullArray::parameter(int parameter) const {
  const Placement& placement = context_.layout.placements()[parameter];
  return unit(placement.unit).narrow(0, placement.offset, placement.numel);
}

at::Tensor FullArray::unit(int unit) const {
  const Unit& extent = context_.unit(unit);
  return flat_.narrow(0, extent.offset, extent.numel);
}

at::Tensor FullArray::shard(int unit) const {
  const Unit& extent = context_.unit(unit);
  return flat_.narrow(0, extent.offset + context_.shard.begin_in_unit(extent), context_.shard.numel(extent));
}

at::Tensor FullArray::load(offload::Range range) {
  const Share owned = context_.owned;
  const std::vector<Unit>& all = context_.layout.units();
  const Unit& extent = all[*std::prev(std::ranges::upper_bound(
      units_, range.begin, {}, [&](int unit) { return owned.begin_in_array(all[unit]); }))];
  const std::int64_t inside = range.begin - owned.begin_in_array(extent);
  return flat_.narrow(0, extent.offset + owned.begin_in_unit(extent) + inside, range.numel);
}

}  // namespace shardrun::zero
