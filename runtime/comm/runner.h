#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include <c10/core/Device.h>

#include "runtime/base/activity.h"
#include "runtime/comm/stream_event.h"

namespace shardrun::comm {

/// A collective under way. It keeps its tensors alive.
class Work {
 public:
  virtual ~Work() = default;
  /// Orders what follows after the collective: blocks on a CPU, and on a GPU makes the current stream
  /// wait. From then on the tensors may be used there, reused or freed. Other streams may call it too.
  void wait(WaitSite site = WaitSite::current()) { wait_at(site); }

 private:
  virtual void wait_at(WaitSite site) = 0;
};

/// Adds its lifetime to Activity::waited_nanoseconds.
class WaitTimer {
 public:
  explicit WaitTimer(Activity& activity) : activity_(activity) {}
  WaitTimer(const WaitTimer&) = delete;
  WaitTimer& operator=(const WaitTimer&) = delete;
  ~WaitTimer() { activity_.waited_nanoseconds += std::chrono::nanoseconds(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;

  Activity& activity_;
  Clock::time_point start_ = Clock::now();
};

/// Decides where tensor collectives run, keeps them in order, and counts them as reached and completed.
class Runner {
 public:
  virtual ~Runner() = default;
  /// `collective` holds the tensors that it uses.
  virtual std::unique_ptr<Work> start(std::function<void()> collective) = 0;
  /// Blocks until all that were started have finished.
  virtual void finish() = 0;
  virtual StreamEvent latest() const { return {}; }
};

/// Runs each collective at once on the calling thread, or with `overlap` on a thread of its own.
std::unique_ptr<Runner> host_runner(Activity& activity, bool overlap);

/// Runs them on a stream of its own. While that has work left, another thread calls `watch` every 10 ms.
std::unique_ptr<Runner> stream_runner(c10::Device device, Activity& activity, std::function<void()> watch);

}  // namespace shardrun::comm
