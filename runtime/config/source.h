#pragma once

#include "runtime/config/resolve.h"
#include "runtime/config/settings.h"

namespace shardrun::config {

/// As much of a job as could be read.
struct PartialJob {
  JobSource source;
  /// What read_job would have thrown; empty if the job is whole.
  std::string problem;
  /// The job file, and the settings files that the job names.
  std::vector<std::filesystem::path> files;
};

/// As read_job, but goes on past a bad value or a missing file. Throws InputError for an unknown flag or a
/// malformed command line.
PartialJob read_partial_job(const std::vector<std::string>& arguments);

/// The settings that read_job packed, with its notes.
Settings unpack(const JobSource& source);

/// Settings with nothing but a DeepSpeed configuration: a path or JSON text. Throws InputError.
Settings read_deepspeed(const std::string& configuration);

/// Settings from those flags of `shardrun run`, by name, that are job keys too. The members of --rdzv_conf
/// that have no effect are added to `ignored`. Throws InputError.
Settings read_run_flags(const std::map<std::string, std::string>& flags, std::vector<std::string>& ignored);

}  // namespace shardrun::config
