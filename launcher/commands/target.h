#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "launcher/output/contact.h"
#include "proto/job_status.h"

namespace shardrun::launcher {

/// The job that a command is about, named by its output folder or by host:port.
class Target {
 public:
  enum class Call { kStatus, kSave, kStop };

  /// Throws InputError if `name` is neither.
  explicit Target(const std::string& name);

  /// Makes the call and returns the job's status. If the job has ended, only returns its status.
  /// Throws InputError where there never was a job, and Error if it does not answer.
  protocol::JobStatus call(Call call = Call::kStatus);

  std::filesystem::path output_dir();

 private:
  std::string name_;
  /// Given, or else learnt from the first answer; the status of a job that has ended is there.
  std::optional<std::filesystem::path> folder_;
  std::optional<Contact> given_;
};

}  // namespace shardrun::launcher
