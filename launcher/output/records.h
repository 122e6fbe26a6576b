#pragma once

#include <optional>
#include <string>

#include "proto/job_status.h"

/// The JSON that users' scripts read. Numbers that are not finite become null.
namespace shardrun::launcher {

/// One line each, without the newline.
std::string to_json(const protocol::StepMetrics& metrics);
std::string to_json(const protocol::Evaluation& evaluation);
std::string to_json(const protocol::JobStatus& status);

/// Each line of our metrics.jsonl has this, which tells the file from a program's own.
inline constexpr const char* kMetricsSignature = ",\"loss_scale\":";

/// The content of failure.json, for a failed job, and how that always begins.
std::string failure_json(const protocol::JobStatus& status);
inline constexpr const char* kFailureBeginning = "{\n  \"rank\": ";

/// The content of all_results.json. Figures in `earlier`, its old content, stay unless replaced.
std::string results_json(const protocol::Results& results, const std::string& earlier);

/// The inverse of to_json; unset if `json` is not a status.
std::optional<protocol::JobStatus> parse_status(const std::string& json);

}  // namespace shardrun::launcher
