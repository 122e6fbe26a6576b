#include "launcher/core/stragglers.h"

#include <algorithm>

namespace shardrun::launcher {
namespace {

constexpr Seconds kWindow{1.5};
constexpr int kWindowsToPersist = 3;
constexpr double kLeastSlowdown = 1.3;
/// The share of the time that the others must lose to it. Where all mostly wait, as on a slow network,
/// the ratio alone would be noise.
constexpr double kLeastLoss = 0.2;

}  // namespace

void StragglerWatch::observe(const Workers& workers, Seconds now) {
  if (!at_window_start_.empty()) {
    if (now - window_start_ < kWindow) return;
    const std::optional<protocol::Straggler> slowest = slowest_in_window(workers);
    const bool again = slowest && slowest_ && slowest->rank == slowest_->rank;
    windows_in_a_row_ = again ? windows_in_a_row_ + 1 : 1;
    slowest_ = slowest;
  }
  at_window_start_ = workers;
  window_start_ = now;
}

std::optional<protocol::Straggler> StragglerWatch::straggler() const {
  return windows_in_a_row_ >= kWindowsToPersist ? slowest_ : std::nullopt;
}

std::optional<protocol::Straggler> StragglerWatch::slowest_in_window(const Workers& workers) const {
  std::vector<std::pair<double, int>> busy;
  for (const WorkerState& worker : workers) {
    const protocol::Heartbeat& before = at_window_start_[worker.rank].beat;
    const double seconds = worker.beat.seconds - before.seconds;
    if (seconds <= 0) return std::nullopt;
    busy.emplace_back(1 - (worker.beat.waited_seconds - before.waited_seconds) / seconds, worker.rank);
  }
  std::ranges::sort(busy);
  const auto [most, rank] = busy.back();
  const double typical = std::max(busy[(busy.size() - 1) / 2].first, 0.01);
  if (most < kLeastSlowdown * typical || most - typical < kLeastLoss) return std::nullopt;
  return protocol::Straggler{.rank = rank, .slowdown = most / typical};
}

}  // namespace shardrun::launcher
