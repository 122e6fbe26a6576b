#pragma once

namespace shardrun::worker {

/// Runs one rank of the job that the agent named in the environment, reports how it ended, and exits.
[[noreturn]] void job_command();

}  // namespace shardrun::worker
