#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "launcher/output/metrics.h"
#include "proto/channel.h"
#include "proto/job_status.h"

namespace shardrun::launcher {

/// Reads a job's events on a thread of its own. It is how a client on another host learns the job's end.
class Follower {
 public:
  enum class Replay { kNothing, kAll };

  /// Blocks until the job has accepted or refused the stream, but no longer than `patience`.
  Follower(const protocol::Channel& channel, Replay replay, std::chrono::seconds patience);
  ~Follower();

  RecentSteps steps() const;
  /// Waits a moment for the stream to end. Unset if it did not end with the job's last status.
  std::optional<protocol::JobStatus> last_status() const;

 private:
  void read(const protocol::Channel& channel, Replay replay);
  void raise(bool& flag);

  const std::unique_ptr<grpc::ClientContext> call_;
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  bool answered_ = false;
  bool over_ = false;
  RecentSteps steps_;
  std::optional<protocol::JobStatus> last_status_;
  std::jthread reader_;
};

}  // namespace shardrun::launcher
