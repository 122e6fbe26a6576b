#pragma once

#include <string>

#include "launcher/report/history.h"
#include "proto/job_status.h"

namespace shardrun::launcher {

/// The content of report.html. It has no script, and loads nothing.
std::string report_page(const protocol::JobStatus& status, const History& history);

}  // namespace shardrun::launcher
