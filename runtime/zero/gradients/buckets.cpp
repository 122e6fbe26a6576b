#include "runtime/zero/gradients/buckets.h"

#include <utility>

#include <ATen/ops/empty.h>

namespace shardrun::zero {

Buckets::Buckets(const Context& context)
    : context_(context),
      buckets_(context.layout.units().size()),
      states_(context.parameters.size(), State::kEmpty),
      never_reserve_(context.parameters.size()) {}

at::Tensor Buckets::reserve(int parameter) {
  const Unit& unit = context_.unit(context_.layout.unit_of(parameter));
  if (unit.parameters.size() == 1 || states_[parameter] != State::kEmpty || never_reserve_[parameter])
    return {};
  states_[parameter] = State::kReserved;
  return slice_of(parameter);
}

void Buckets::fill(int parameter, const at::Tensor& gradient) {
  const int unit = context_.layout.unit_of(parameter);
  if (context_.unit(unit).parameters.size() == 1) {
    buckets_[unit] = gradient;
  } else if (states_[parameter] != State::kReserved) {
    slice_of(parameter).copy_(gradient);
  } else if (slice_of(parameter).const_data_ptr() != gradient.const_data_ptr()) {
    never_reserve_[parameter] = true;
    cancel_reservations(unit);
    slice_of(parameter).copy_(gradient);
  }
  states_[parameter] = State::kFilled;
}

at::Tensor Buckets::close(int unit) {
  cancel_reservations(unit);
  const at::Tensor bucket = std::exchange(buckets_[unit], {});
  if (!bucket.defined()) return at::empty({0}, context_.options(context_.dtype));
  std::int64_t end = 0;
  for (const int parameter : context_.unit(unit).parameters) {
    if (std::exchange(states_[parameter], State::kEmpty) != State::kFilled) continue;
    const Placement& placement = context_.layout.placements()[parameter];
    if (end < placement.offset) bucket.slice(0, end, placement.offset).zero_();
    end = placement.offset + placement.numel;
  }
  return bucket.narrow(0, 0, end);
}

at::Tensor Buckets::slice_of(int parameter) {
  const Placement& placement = context_.layout.placements()[parameter];
  at::Tensor& bucket = buckets_[placement.unit];
  if (!bucket.defined()) {
    bucket = at::empty({context_.unit(placement.unit).numel}, context_.options(context_.dtype));
  }
  return bucket.narrow(0, placement.offset, placement.numel);
}

void Buckets::cancel_reservations(int unit) {
  bool any = false;
  for (const int parameter : context_.unit(unit).parameters) {
    if (states_[parameter] != State::kReserved) continue;
    states_[parameter] = State::kEmpty;
    any = true;
  }
  if (any) buckets_[unit] = buckets_[unit].clone();
}

}  // namespace shardrun::zero
