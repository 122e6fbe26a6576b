#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "launcher/core/coordinator.h"

namespace shardrun::launcher {

struct Launch {
  JobPlan plan;
  std::filesystem::path worker_program;
  std::filesystem::path output_dir;
  /// The folder is about to be deleted, so the console does not speak of it.
  bool temporary_output = false;
  double logging_steps = 500;
  /// The console's first lines.
  std::vector<std::string> notes;
};

/// Runs a job on this host to its end: feeds the Coordinator from gRPC, signals and the clock, and
/// carries out its actions. Throws InputError if the output folder cannot be claimed.
ExitCode run_job(const Launch& launch);

}  // namespace shardrun::launcher
