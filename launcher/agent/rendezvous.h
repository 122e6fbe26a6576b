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

/// A text that differs between the jobs of one host, so that one secret gives each its own credentials.
std::string job_purpose(const config::ClusterConfig& cluster, const std::filesystem::path& contact_file);

/// Where a job takes the nodes that know the user's secret, and what their credentials are derived from.
struct SecretDoor {
  /// The user's. Without one, it follows from the job, and the coordinator listens there if it is free: a
  /// node that cannot see the contact file can then still join, and have the preflight say so.
  int port = 0;
  std::string secret;
  std::string purpose;
};

/// Unset if the nodes cannot find each other that way, or if the user named no secret and the usual one
/// cannot be had.
std::optional<SecretDoor> find_secret_door(const config::ClusterConfig& cluster,
                                           const std::filesystem::path& contact_file);

/// Waits for the coordinator, which it knows by `contact_file` unless that is empty, or else by
/// `cluster.master` and the secret; then serves the job. Returns the job's exit code, and prints its last
/// words. Throws Error.
ExitCode rendezvous_and_serve(const config::ClusterConfig& cluster, const std::filesystem::path& contact_file,
                              const AgentOptions& options);

/// Tries for a few seconds to tell the coordinator why this node cannot take part. Throws Error.
void send_setup_error(const config::ClusterConfig& cluster, const std::filesystem::path& contact_file,
                      const protocol::Application& application);

}  // namespace shardrun::launcher
