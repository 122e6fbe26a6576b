#include "runtime/zero/weights/residency.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace shardrun::zero {

Budget budget_for(const Layout& layout, const config::ZeroConfig& config) {
  const std::int64_t unit = layout.typical_unit_numel();
  const std::int64_t prefetch = config.prefetch_numel >= 0 ? config.prefetch_numel : unit;
  // The two claimed units, and what is gathered ahead.
  const std::int64_t room =
      2 * unit + std::clamp(prefetch, unit, std::max(unit, layout.numel() + layout.frozen_numel()));
  return {.live_numel = config.max_live_numel >= 0 ? config.max_live_numel : room,
          .prefetch_numel = prefetch};
}

Residency::Residency(const Layout& layout, Budget budget) : units_(layout.units()), budget_(budget) {
  std::vector<int> order;
  for (int unit = 0; unit < layout.unit_count(); ++unit) {
    if (!units_[unit].persistent) order.push_back(unit);
  }
  // The first guess is all units forward and then back again. At the turn, the last two are still claimed.
  for (std::int64_t i = std::ssize(order) - 3; i >= 0; --i) order.push_back(order[i]);
  expect(std::move(order));
}

bool Residency::claimed(int unit) const {
  return unit == last_claimed_[0] || unit == last_claimed_[1] || persistent_.contains(unit);
}

bool Residency::oversized(int unit) const {
  return !units_[unit].persistent && units_[unit].numel > budget_.live_numel;
}

Residency::Moves Residency::claim(int unit) {
  if (claimed(unit)) return {.gather = {unit}};
  if (units_[unit].persistent) {
    persistent_.insert(unit);
    return {.gather = {unit}};
  }
  last_claimed_ = {unit, last_claimed_[0]};
  observed_.push_back(unit);
  advance_to(unit);

  Moves moves;
  if (resident_.contains(unit)) {
    make_room(0, moves);
  } else {
    admit(unit, moves);
  }
  prefetch(moves);
  return moves;
}

Residency::Moves Residency::end_pass() {
  if (!observed_.empty()) expect(std::exchange(observed_, {}));
  last_claimed_ = {kNone, kNone};
  Moves moves;
  make_room(0, moves);
  return moves;
}

Residency::Moves Residency::release_all() {
  resident_.merge(persistent_);
  Moves moves{.release = {resident_.begin(), resident_.end()}};
  resident_.clear();
  live_numel_ = 0;
  last_claimed_ = {kNone, kNone};
  return moves;
}

void Residency::expect(std::vector<int> order) {
  expected_ = std::move(order);
  uses_.assign(units_.size(), {});
  for (std::int64_t i = 0; i < std::ssize(expected_); ++i) uses_[expected_[i]].push_back(i);
  cursor_ = 0;
  lost_ = false;
}

void Residency::advance_to(int unit) {
  // One claim out of order, such as a tied embedding, is no reason to jump; two in a row are.
  constexpr std::int64_t kNearby = 8;
  // A program that never ends a pass, as in generation, comes back to the start.
  if (lost_ && !uses_[unit].empty() && uses_[unit].front() < std::min(cursor_, kNearby)) cursor_ = 0;
  const auto use = std::ranges::lower_bound(uses_[unit], cursor_);
  lost_ = use == uses_[unit].end() || (!lost_ && *use - cursor_ >= kNearby);
  if (!lost_) cursor_ = *use + 1;
}

std::int64_t Residency::distance_to(int unit) const {
  const std::vector<std::int64_t>& uses = uses_[unit];
  if (uses.empty() || oversized(unit)) return std::numeric_limits<std::int64_t>::max();
  const auto use = std::ranges::lower_bound(uses, cursor_);
  return (use == uses.end() ? std::ssize(expected_) + uses.front() : *use) - cursor_;
}

std::int64_t Residency::evictable_numel(std::int64_t beyond) const {
  std::int64_t numel = 0;
  for (const int unit : resident_) {
    if (!claimed(unit) && distance_to(unit) > beyond) numel += units_[unit].numel;
  }
  return numel;
}

void Residency::make_room(std::int64_t numel, Moves& moves) {
  while (numel > budget_.live_numel - live_numel_) {
    const auto victim = std::ranges::max_element(
        resident_, {}, [&](int unit) { return claimed(unit) ? -1 : distance_to(unit); });
    if (victim == resident_.end() || claimed(*victim)) return;
    live_numel_ -= units_[*victim].numel;
    moves.release.push_back(*victim);
    resident_.erase(victim);
  }
}

void Residency::admit(int unit, Moves& moves) {
  make_room(units_[unit].numel, moves);
  resident_.insert(unit);
  live_numel_ += units_[unit].numel;
  moves.gather.push_back(unit);
}

void Residency::prefetch(Moves& moves) {
  std::int64_t ahead = 0;
  for (std::int64_t i = cursor_; i < std::ssize(expected_); ++i) {
    const int unit = expected_[i];
    const std::int64_t numel = units_[unit].numel;
    if (!resident_.contains(unit)) {
      const std::int64_t lacking = numel - (budget_.live_numel - live_numel_);
      if (ahead >= budget_.prefetch_numel || (lacking > 0 && lacking > evictable_numel(i - cursor_))) {
        moves.upcoming = unit;
        return;
      }
      admit(unit, moves);
    }
    ahead += numel;
  }
}

}  // namespace shardrun::zero
