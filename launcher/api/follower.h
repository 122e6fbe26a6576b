#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "launcher/api/status_screen.h"
#include "proto/channel.h"
#include "proto/job_status.h"

namespace shardrun::launcher {

/// Reads a job's events on a thread of its own. It is how a client on another host learns the job's end.
class Follower {
 public:
  enum class Replay { kNothing, kAll };

  /// Blocks until the job has accepted or refused the stream, but no longer than `patience`.
  static std::unique_ptr<Follower> start(const protocol::Channel& channel, Replay replay,
                                         std::chrono::seconds patience);

  virtual ~Follower() = default;

  virtual RecentSteps steps() const = 0;

  /// Waits a moment for the stream to end. Unset if it did not end with the job's last status.
  virtual std::optional<protocol::JobStatus> last_status() const = 0;
};

}  // namespace shardrun::launcher
