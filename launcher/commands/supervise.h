#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "launcher/agent/program.h"
#include "launcher/sites/site.h"
#include "runtime/config/launch_config.h"

namespace shardrun::launcher {

struct ProgramJob {
  Program program;
  config::LaunchConfig launch;
  Site site;
  /// The job's output folder: its logs, status and failure.json. Empty: a temporary one.
  std::filesystem::path log_dir;
  /// How long a process has between the signal that asks it to end and SIGKILL.
  double shutdown_seconds = 30;
  /// The console's first lines.
  std::vector<std::string> notes;
};

/// Plays this process's part in `shardrun run`. It has succeeded once every rank has exited with 0. The
/// launcher's own lines go to standard error. Throws InputError.
Ending supervise(const ProgramJob& job);

}  // namespace shardrun::launcher
