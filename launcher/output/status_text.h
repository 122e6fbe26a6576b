#pragma once

#include <string>

#include "launcher/core/actions.h"
#include "proto/job_status.h"

/// Text for people. Each line of a report ends with a newline.
namespace shardrun::launcher {

/// "running: step 412/1000, loss 3.8127, 0 skipped, 0 restarts, checkpoint-400".
std::string summary_line(const protocol::JobStatus& status);

/// What stands after a worker's row in a table; empty for one that needs no attention.
std::string remark_on(const protocol::WorkerStatus& worker, const protocol::JobStatus& status);

/// What `shardrun status` prints.
std::string status_report(const protocol::JobStatus& status);

/// What a failed job prints last: the log's tail and the consequences, then the cause.
/// `output_dir` is empty if the logs are not kept.
std::string failure_report(const protocol::Fault& fault, const std::string& output_dir);

/// What a job that succeeded or was stopped prints last.
std::string closing_report(ExitCode code, const protocol::JobStatus& status);

}  // namespace shardrun::launcher
