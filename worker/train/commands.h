#pragma once

#include <string>
#include <vector>

namespace shardrun::worker {

/// Runs one rank of the job that the agent named in the environment, reports how it ended, and exits.
[[noreturn]] void job_command();

/// `shardrun plan` and `shardrun export`, given the words after the command.
/// They return the exit code, or throw InputError.
int plan_command(const std::vector<std::string>& words);
int export_command(const std::vector<std::string>& words);

}  // namespace shardrun::worker
