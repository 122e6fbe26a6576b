#include "runtime/zero/rounds.h"

#include <span>
#include <utility>

#include "runtime/comm/collectives.h"

namespace shardrun::zero {

Rounds::Rounds(comm::Collectives& collectives, int unit_count, Services services)
    : collectives_(collectives), unit_count_(unit_count), services_(std::move(services)) {}

void Rounds::gather(int unit) { serve_until({Kind::kGather, unit}); }

void Rounds::reduce(int unit) { serve_until({Kind::kReduce, unit}); }

void Rounds::end_pass() {
  serve_until({Kind::kEnd});
  backward_ = false;
}

std::int64_t Rounds::position_of(Need need) const {
  if (need.kind == Kind::kEnd) return 3 * unit_count_;
  if (need.kind == Kind::kGather && !backward_) return need.unit;
  return unit_count_ + 2 * (unit_count_ - 1 - need.unit) + (need.kind == Kind::kReduce ? 1 : 0);
}

Rounds::Need Rounds::need_at(std::int64_t position) const {
  if (position < unit_count_) return {Kind::kGather, static_cast<int>(position)};
  const auto back = static_cast<int>(position - unit_count_);
  if (back == 2 * unit_count_) return {Kind::kEnd};
  return {back % 2 == 0 ? Kind::kGather : Kind::kReduce, unit_count_ - 1 - back / 2};
}

void Rounds::serve_until(Need need) {
  Need served{};
  do {
    std::int64_t position = position_of(need);
    collectives_.all_reduce(std::span(&position, 1), comm::Reduction::kMin);
    served = need_at(position);
    if (served.kind == Kind::kGather) services_.gather(served.unit);
    if (served.kind == Kind::kReduce) services_.reduce(served.unit);
  } while (served != need);
}

}  // namespace shardrun::zero
