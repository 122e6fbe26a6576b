#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "launcher/output/metrics.h"
#include "proto/job_status.h"

/// What `shardrun status --watch` shows.
namespace shardrun::launcher {

struct Screen {
  std::size_t columns = 80;
  std::size_t rows = 24;
  bool unicode = true;
};

/// A bar for each value, or for the mean of each run of them if there are more than `width`. A value that
/// is not finite counts for nothing, and a bar with no other is "!".
std::string sparkline(const std::vector<double>& values, std::size_t width, bool unicode);

/// Lines that fit the screen. Where the ranks do not, those that need attention come first, and the
/// others share a row for each host.
std::vector<std::string> status_screen(const protocol::JobStatus& status, const RecentSteps& steps,
                                       const Screen& screen);

/// The same in one line, for a pipe or a file.
std::string status_line(const protocol::JobStatus& status, const RecentSteps& steps);

}  // namespace shardrun::launcher
