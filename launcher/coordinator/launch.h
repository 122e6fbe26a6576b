#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "launcher/agent/agent.h"
#include "launcher/core/coordinator.h"
#include "launcher/sites/site.h"

namespace shardrun::launcher {

/// A job, as the command line of one of its processes describes it.
struct Launch {
  /// Less its membership, which follows from the site.
  JobPlan plan;
  Site site;
  /// Unset for a training job.
  std::optional<protocol::Program> program;
  std::filesystem::path output_dir;
  /// The folder is about to be deleted, so the console does not speak of it.
  bool temporary_output = false;
  /// What every node must be able to read.
  std::vector<std::filesystem::path> inputs;
  double logging_steps = 500;
  /// The names of the experiment trackers that the job reports to.
  std::vector<std::string> trackers;
};

/// Plays this process's part in a job to the end: as its coordinator, as one of its agents, or as both.
/// Forks, so call it before any thread starts. Throws Error.
Ending take_part(Launch launch);

/// The coordinator's part. `own_agent`, if any, works in this process. Throws InputError if the output folder
/// or the port cannot be had.
Ending run_job(const Launch& launch, const std::optional<AgentOptions>& own_agent);

/// For a process that cannot take part: if another is the coordinator and can be found in a moment, tells it
/// why, so that it does not wait for this node. Needs only the site of `launch`.
void report_setup_error(const Launch& launch, const std::string& problem);

/// Until a job runs there is nothing to save or clean up, so a stop signal is an exit with its code. Also
/// keeps a closed console or a limit on file size from killing the process.
void prepare_signals();

}  // namespace shardrun::launcher
