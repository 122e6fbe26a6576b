#pragma once

#include <chrono>
#include <ctime>
#include <functional>
#include <thread>

#include "launcher/core/events.h"

namespace shardrun::launcher {

/// The agent's side of the note "Leases". It renews on a thread of its own, and says when three quarters of
/// the lease have passed without a renewal. At nine tenths, unless it has been destroyed, the kernel kills
/// this process, even if that is stopped; the workers go with it.
class LeaseKeeper {
 public:
  /// Makes one try that takes no longer than it is given, and returns whether the lease was renewed.
  using Renew = std::function<bool(Seconds patience)>;

  /// Blocks for the first renewal. Throws Error without one.
  LeaseKeeper(Seconds length, Renew renew, std::function<void()> on_expiry);
  LeaseKeeper(const LeaseKeeper&) = delete;
  LeaseKeeper& operator=(const LeaseKeeper&) = delete;
  ~LeaseKeeper();

 private:
  using Clock = std::chrono::steady_clock;

  bool renew(Seconds patience);
  void keep(const std::stop_token& stop);

  const Seconds length_;
  const Renew renew_;
  const std::function<void()> on_expiry_;
  /// When the last renewal that succeeded was sent.
  Clock::time_point renewed_at_;
  timer_t backstop_{};
  std::jthread thread_;
};

}  // namespace shardrun::launcher
