#include "runtime/zero/gradients/buckets.h"

#include <utility>

#include <ATen/ops/empty.h>

namespace shardrun::zero {

Buckets::Buckets(const Context& context)
    : context_(context),
      buckets_(context.layout.units().size()),
      slots_(context.parameters.size(), Slot::kEmpty),
      defaulted_(context.parameters.size()) {}

at::Tensor Buckets::lend(int parameter) {
  const Unit& unit = context_.layout.units()[context_.layout.placements()[parameter].unit];
  if (unit.parameters.size() == 1 || slots_[parameter] != Slot::kEmpty || defaulted_[parameter]) return {};
  slots_[parameter] = Slot::kLent;
  return place(parameter);
}

void Buckets::fill(int parameter, const at::Tensor& gradient) {
  const int unit = context_.layout.placements()[parameter].unit;
  if (context_.layout.units()[unit].parameters.size() == 1) {
    buckets_[unit] = gradient;
  } else if (slots_[parameter] != Slot::kLent) {
    place(parameter).copy_(gradient);
  } else if (place(parameter).const_data_ptr() != gradient.const_data_ptr()) {
    defaulted_[parameter] = true;
    abandon_loans(unit);
    place(parameter).copy_(gradient);
  }
  slots_[parameter] = Slot::kFilled;
}

at::Tensor Buckets::close(int unit) {
  abandon_loans(unit);
  const at::Tensor bucket = std::exchange(buckets_[unit], {});
  if (!bucket.defined()) return at::empty({0}, context_.options(context_.dtype));
  std::int64_t end = 0;
  for (const int parameter : context_.layout.units()[unit].parameters) {
    if (std::exchange(slots_[parameter], Slot::kEmpty) != Slot::kFilled) continue;
    const Placement& placement = context_.layout.placements()[parameter];
    if (end < placement.offset) bucket.slice(0, end, placement.offset).zero_();
    end = placement.offset + placement.numel;
  }
  return bucket.narrow(0, 0, end);
}

at::Tensor Buckets::place(int parameter) {
  const Placement& placement = context_.layout.placements()[parameter];
  at::Tensor& bucket = buckets_[placement.unit];
  if (!bucket.defined()) {
    bucket = at::empty({context_.layout.units()[placement.unit].numel}, context_.options(context_.dtype));
  }
  return bucket.narrow(0, placement.offset, placement.numel);
}

void Buckets::abandon_loans(int unit) {
  bool any = false;
  for (const int parameter : context_.layout.units()[unit].parameters) {
    if (slots_[parameter] != Slot::kLent) continue;
    slots_[parameter] = Slot::kEmpty;
    any = true;
  }
  if (any) buckets_[unit] = buckets_[unit].clone();
}

}  // namespace shardrun::zero
