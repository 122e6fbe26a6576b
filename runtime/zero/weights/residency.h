#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "runtime/config/engine_config.h"
#include "runtime/zero/state/layout.h"

namespace shardrun::zero {

/// Stage 3's limits in elements, with the defaults filled in.
struct Budget {
  std::int64_t live_numel = 0;
  std::int64_t prefetch_numel = 0;
};

Budget budget_for(const Layout& layout, const config::ZeroConfig& config);

/// Decides which units are resident at stage 3, and moves no data itself. A unit is claimed when a round
/// serves a gather of it. All ranks see the same claims, so they decide alike. It expects each pass to claim
/// units in the order that the last one did, prefetches along that order, and evicts what is needed latest. A
/// wrong guess costs time, never correctness.
class Residency {
 public:
  /// What ShardedWeights must do next, in this order.
  struct Moves {
    std::vector<int> release;
    std::vector<int> gather;
    /// The gather expected next, for a slow source to read ahead.
    std::optional<int> upcoming;
  };

  Residency(const Layout& layout, Budget budget);

  /// Whether an operator may use the unit without a round. That holds for the last two claimed, which
  /// stay whatever the budget, and for persistent units once claimed.
  bool claimed(int unit) const;
  /// Whether the unit is larger than the whole budget, and so goes as soon as it is not claimed.
  bool oversized(int unit) const;

  /// Makes the unit resident. One that is claimed already is gathered again, since some rank evicted it
  /// early.
  Moves claim(int unit);
  Moves end_pass();
  /// Evicts every unit, for when the weights are about to change.
  Moves release_all();

 private:
  static constexpr int kNone = -1;

  void expect(std::vector<int> order);
  void advance_to(int unit);
  std::int64_t distance_to(int unit) const;
  std::int64_t evictable_numel(std::int64_t beyond) const;
  void make_room(std::int64_t numel, Moves& moves);
  void admit(int unit, Moves& moves);
  void prefetch(Moves& moves);

  const std::vector<Unit>& units_;
  Budget budget_;
  std::set<int> resident_;
  std::set<int> persistent_;
  std::int64_t live_numel_ = 0;
  std::array<int, 2> last_claimed_{kNone, kNone};

  /// The claims of this pass so far, and of the last one.
  std::vector<int> observed_;
  std::vector<int> expected_;
  /// By unit: its indices in expected_.
  std::vector<std::vector<std::int64_t>> uses_;
  /// The index in expected_ of the next claim.
  std::int64_t cursor_ = 0;
  /// Whether the latest claim was not near the cursor in expected_.
  bool lost_ = false;
};

}  // namespace shardrun::zero
