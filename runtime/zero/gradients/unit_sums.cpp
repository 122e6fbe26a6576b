#include "runtime/zero/gradients/unit_sums.h"

#include <iterator>

#include <ATen/ops/empty.h>

#include "runtime/offload/bounds.h"
#include "runtime/zero/rounds/plain_mode.h"

namespace shardrun::zero {

UnitSums::UnitSums(const Context& context) {
  for (int unit = 0; unit < context.layout.unit_count(); ++unit) {
    const offload::Range range = context.shard_range(unit);
    if (!context.unit(unit).frozen && range.numel > 0) shards_[range.begin] = {.range = range};
  }
}

UnitSums::Shard& UnitSums::shard_with(offload::Range range) {
  const auto next = shards_.upper_bound(range.begin);
  if (next == shards_.begin() || !std::prev(next)->second.range.contains(range))
    throw Error("{} gradient sums from {} do not lie in one unit", range.numel, range.begin);
  return std::prev(next)->second;
}

at::Tensor UnitSums::part(offload::Range range, bool overwritten) {
  const PlainMode plain;
  if (range.numel == 0) return at::empty({0}, at::kFloat);
  const std::lock_guard lock(mutex_);
  Shard& shard = shard_with(range);
  if (!shard.values.defined()) {
    shard.values = at::empty({shard.range.numel}, at::kFloat);
    if (!overwritten || !range.contains(shard.range)) shard.values.zero_();
  }
  return shard.values.narrow(0, range.begin - shard.range.begin, range.numel);
}

void UnitSums::store(offload::Range range, const at::Tensor& values) {
  offload::check_values(values, range, at::kFloat, c10::kCPU);
  const at::Tensor place = blank(range);
  if (place.const_data_ptr() != values.const_data_ptr()) place.copy_(values);
}

void UnitSums::discard(offload::Range range) {
  if (range.numel == 0) return;
  const std::lock_guard lock(mutex_);
  if (Shard& shard = shard_with(range); range.contains(shard.range)) shard.values.reset();
}

}  // namespace shardrun::zero
