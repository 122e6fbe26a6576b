#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <string>

#include <shardrun/v1/job.pb.h>

namespace shardrun::launcher {

/// A job's newest events, for any number of readers on any threads. A reader is only a sequence number:
/// one that falls behind misses events, and is told how many.
class Journal {
 public:
  explicit Journal(std::size_t max_bytes = 4 << 20) : max_bytes_(max_bytes) {}

  /// Gives the event its sequence and time. Events after `ended` are ignored.
  void append(v1::JobEvent event);

  /// The oldest event that is kept after `sequence`; unset if none comes within `patience`.
  std::optional<v1::JobEvent> next_after(std::int64_t sequence, std::chrono::milliseconds patience) const;

  /// 0 before the first event.
  std::int64_t newest() const;
  bool has_ended() const;
  bool ends_with(std::int64_t sequence) const { return has_ended() && sequence >= newest(); }

 private:
  const std::size_t max_bytes_;
  mutable std::mutex mutex_;
  mutable std::condition_variable grown_;
  /// Serialised. The newest is always kept.
  std::deque<std::string> events_;
  std::size_t bytes_ = 0;
  std::int64_t newest_ = 0;
  bool ended_ = false;
};

}  // namespace shardrun::launcher
