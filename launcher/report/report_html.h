#pragma once

#include <string>

#include "launcher/report/history.h"
#include "proto/job_status.h"

namespace shardrun::launcher {

/// How our report.html begins, which tells it from another tool's file of that name.
inline constexpr const char* kReportBeginning = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
)";

/// The content of report.html. It has no script, and loads nothing.
std::string report_html(const protocol::JobStatus& status, const History& history,
                        const protocol::RunSummary& summary = {});

}  // namespace shardrun::launcher
