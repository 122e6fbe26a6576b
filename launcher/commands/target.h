#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "launcher/api/follower.h"
#include "launcher/api/logs.h"
#include "launcher/output/contact.h"
#include "proto/channel.h"
#include "proto/job_status.h"

namespace shardrun::launcher {

/// The job that a command is about, named by its output folder or by host:port.
class Target {
 public:
  enum class Call { kStatus, kSave, kStop };

  /// Throws InputError if `name` is neither.
  explicit Target(const std::string& name);

  /// From the next call on, reads the job's events too. Then its end is seen from any host.
  void follow(Follower::Replay replay) { replay_ = replay; }
  RecentSteps steps() const { return follower_ ? follower_->steps() : RecentSteps(); }

  /// Makes the call and returns the job's status. If the job has ended, only returns its status.
  /// Throws InputError where there never was a job, and Error if it does not answer.
  protocol::JobStatus call(Call call = Call::kStatus);

  /// From the folder if that was given, and else from the coordinator.
  void read_logs(const LogsOptions& options, const LogSink& sink);

 private:
  void connect(const Contact& contact);
  /// Unset if there is no answer; `problem` then says why.
  std::optional<protocol::JobStatus> ask(const Contact& contact, Call call, std::string& problem);

  std::string name_;
  /// The job's output folder, as given or as the first answer names it. It holds the status of an ended job.
  std::optional<std::filesystem::path> folder_;
  std::optional<Contact> given_;

  std::optional<Follower::Replay> replay_;
  /// The token of the channel and the follower.
  std::string token_;
  std::optional<protocol::Channel> channel_;
  std::unique_ptr<Follower> follower_;
};

}  // namespace shardrun::launcher
