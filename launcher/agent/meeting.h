#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "launcher/agent/agent.h"
#include "runtime/config/cluster_config.h"

/// How agents that the coordinator did not start find it, and prove that they belong.
namespace shardrun::launcher {

inline constexpr const char* kSecretVariable = "SHARDRUN_SECRET";

/// The secret in `file`, or else in SHARDRUN_SECRET, or else in ~/.config/shardrun/secret, which is made if
/// it is missing. Throws InputError.
std::string find_secret(const std::filesystem::path& file);

/// The same for a job whose nodes may meet by it: one with a known port. Unset if they cannot, or if the user
/// named none and the usual one cannot be had.
std::optional<std::string> job_secret(const config::ClusterConfig& cluster);

/// What a secret's credentials for that job are derived for.
std::string job_purpose(const config::ClusterConfig& cluster);

/// Waits for the coordinator, which it knows by `contact_file` unless that is empty, or else by
/// `cluster.master` and the secret; then serves the job. Returns the job's exit code, and prints its last
/// words. Throws Error.
ExitCode meet_and_serve(const config::ClusterConfig& cluster, const std::filesystem::path& contact_file,
                        const AgentOptions& options);

}  // namespace shardrun::launcher
