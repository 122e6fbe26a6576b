#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "launcher/core/actions.h"
#include "proto/job_status.h"

namespace shardrun::launcher {

/// Keeps the TensorBoard events and report.html in a job's output folder. It writes nothing before training
/// begins.
class RunReports {
 public:
  struct Options {
    std::filesystem::path output_dir;
    std::function<protocol::JobStatus()> status;
    /// Told once of each report that cannot be written, which is no reason to end a job.
    std::function<void(const std::string& line)> warn;
    /// Whether the folder is still the job's. It is asked from any thread.
    std::function<bool()> may_write = [] { return true; };
    /// A program's training begins with its first step. It reports a start at step 0 when it makes its engine
    /// and another if it then loads a checkpoint, and the first must not drop the earlier steps' records.
    bool of_program = false;
  };

  static std::unique_ptr<RunReports> create(Options options);

  virtual ~RunReports() = default;

  /// Takes each action after it has been carried out. On EndJob, blocks until the report is written.
  virtual void observe(const Action& action) = 0;
};

}  // namespace shardrun::launcher
