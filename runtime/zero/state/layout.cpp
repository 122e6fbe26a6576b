#include "runtime/zero/state/layout.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

namespace shardrun::zero {
namespace {

constexpr std::int64_t kMebi = 1 << 20;

std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

/// A GPU's links need large messages. A CPU does best with units that stay in its last-level cache.
std::int64_t preferred_unit_numel(std::int64_t total, bool on_gpu) {
  return on_gpu ? std::clamp(total / 32, 4 * kMebi, 64 * kMebi) : std::clamp(total / 128, kMebi, 4 * kMebi);
}

bool has_room(const Unit& unit, std::int64_t numel, std::int64_t preferred, std::int64_t limit) {
  const std::int64_t grown = unit.numel + numel;
  // A small parameter, such as a bias, joins a full unit to save a collective. A large parameter stays alone,
  // so that its gradient can serve as the unit's bucket without a copy.
  const bool rides_along = numel <= preferred / 16 && unit.numel <= preferred;
  return grown <= limit && (grown <= preferred || rides_along);
}

}  // namespace

Layout::Layout(std::span<const std::int64_t> parameter_numels, const config::ZeroConfig& config,
               int world_size, bool on_gpu, const std::vector<bool>& frozen, const std::vector<bool>& fp32) {
  const std::int64_t total = std::reduce(parameter_numels.begin(), parameter_numels.end());
  const std::int64_t preferred = preferred_unit_numel(total, on_gpu);
  std::int64_t persistent_left = config.stage == 3 ? config.max_persistent_numel : -1;
  // The newest unit of each kind.
  std::map<std::tuple<bool, bool, bool>, int> last;

  for (const std::int64_t numel : parameter_numels) {
    const bool persistent = numel < config.persistence_threshold && numel <= persistent_left;
    if (persistent) persistent_left -= numel;
    const bool is_frozen = !frozen.empty() && frozen[placements_.size()];
    const bool is_fp32 = !fp32.empty() && fp32[placements_.size()];
    int& current = last.try_emplace({persistent, is_frozen, is_fp32}, -1).first->second;
    if (current < 0 || !has_room(units_[current], numel, preferred, config.max_unit_numel)) {
      current = unit_count();
      units_.push_back({.persistent = persistent, .frozen = is_frozen, .fp32 = is_fp32});
    }
    Unit& unit = units_[current];
    unit.parameters.push_back(static_cast<int>(placements_.size()));
    placements_.push_back({.unit = current, .offset = unit.numel, .numel = numel});
    unit.numel += round_up(numel, kAlignment);
  }

  for (Unit& unit : units_) {
    unit.numel = round_up(std::max<std::int64_t>(unit.numel, 1), kAlignment * world_size);
    std::int64_t& end = unit.frozen ? frozen_numel_ : numel_;
    unit.offset = end;
    end += unit.numel;
  }
}

std::int64_t Layout::typical_unit_numel() const {
  std::vector<std::int64_t> sizes;
  for (const Unit& unit : units_) {
    if (!unit.persistent) sizes.push_back(unit.numel);
  }
  std::ranges::sort(sizes, std::greater());
  return sizes.empty() ? 0 : sizes[sizes.size() > 4 ? 2 : 0];
}

Piece Layout::piece(int parameter, Share share) const {
  const Placement& placement = placements_[parameter];
  const Unit& unit = units_[placement.unit];
  const std::int64_t first = share.begin_in_unit(unit);
  const std::int64_t begin = std::max(placement.offset, first);
  const std::int64_t end = std::min(placement.offset + placement.numel, first + share.numel(unit));
  if (end <= begin) return {.parameter = parameter};
  return {.parameter = parameter,
          .begin = begin - placement.offset,
          .numel = end - begin,
          .position = share.begin_in_array(unit) + begin - first};
}

std::vector<Chunk> Layout::chunks(Share share, std::int64_t max_numel, bool frozen) const {
  std::vector<Chunk> result;
  for (const Unit& unit : units_) {
    if (unit.frozen != frozen) continue;
    const std::int64_t unit_end = share.begin_in_array(unit) + share.numel(unit);
    for (std::int64_t position = share.begin_in_array(unit); position < unit_end;) {
      Chunk chunk{.position = position, .numel = std::min(max_numel, unit_end - position)};
      for (const int parameter : unit.parameters) {
        const Piece whole = piece(parameter, share);
        const std::int64_t begin = std::max(whole.position, position);
        const std::int64_t end = std::min(whole.position + whole.numel, position + chunk.numel);
        if (begin < end)
          chunk.pieces.push_back({parameter, whole.begin + begin - whole.position, end - begin, begin});
      }
      position += chunk.numel;
      result.push_back(std::move(chunk));
    }
  }
  return result;
}

}  // namespace shardrun::zero
