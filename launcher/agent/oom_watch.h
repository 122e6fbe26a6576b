#pragma once

#include <cstdint>
#include <filesystem>
#include <utility>

#include "runtime/base/host_memory.h"

namespace shardrun::launcher {

/// Tells the out-of-memory killer's SIGKILL from anyone else's. Only the kernel's log names its
/// victim, and users cannot read that; but anyone can read its count of kills.
class OomWatch {
 public:
  explicit OomWatch(std::filesystem::path counters = "/proc/vmstat") : counters_(std::move(counters)) {}

  /// Whether the kernel has killed a process since the second most recent call of age().
  bool killed_lately() const { return read_count() > older_count_; }

  /// Call it now and then, so that another process's old death is not taken for a worker's. A victim
  /// can take seconds to die, so one call is not enough to forget it.
  void age() { older_count_ = std::exchange(newer_count_, read_count()); }

  void forget() { older_count_ = newer_count_ = read_count(); }

 private:
  std::int64_t read_count() const { return read_number(counters_, "oom_kill ").value_or(0); }

  std::filesystem::path counters_;
  std::int64_t older_count_ = read_count();
  std::int64_t newer_count_ = older_count_;
};

}  // namespace shardrun::launcher
