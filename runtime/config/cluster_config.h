#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardrun::config {

struct JobSource;

struct NodeRange {
  int min = 1;
  int max = 1;
};

/// `host` is empty and `port` is 0 where they were not given.
struct Endpoint {
  std::string host;
  int port = 0;

  /// "host:port", with an IPv6 address in brackets.
  std::string text() const;
};

/// What the user said about a job's nodes. Only the launcher reads it.
struct ClusterConfig {
  std::optional<NodeRange> nnodes;
  std::optional<int> node_rank;
  /// From rdzv_endpoint, or else master_addr and master_port.
  Endpoint master;
  /// Whether this node is the endpoint, if its name should not decide.
  std::optional<bool> is_host;
  /// A node joins only a job with the same one.
  std::string rdzv_id;
  /// The address at which the other nodes reach this one, if not the one that reaches the coordinator.
  std::string local_addr;
  double join_timeout_seconds = 600;
  /// How long a job that has its least number of nodes waits for more before it starts.
  double last_call_seconds = 5;

  std::filesystem::path hostfile;
  std::string include;
  std::string exclude;
  int ssh_port = 0;
  std::string launcher_args;
  bool no_ssh = false;
  std::filesystem::path venv_script;
  /// Standing agents to run on.
  std::vector<Endpoint> agents;
  bool requeue = false;

  /// Where the coordinator listens, if not where the job needs it to.
  Endpoint api_address;
  std::filesystem::path secret_file;
  std::filesystem::path tls_certificate;
  std::filesystem::path tls_key;
};

/// Both throw InputError. `source` names the setting in it.
ClusterConfig resolve_cluster(const JobSource& source);
/// "HOST", "HOST:PORT", ":PORT" or "[IPV6]:PORT".
Endpoint parse_endpoint(std::string_view text, std::string_view source);

}  // namespace shardrun::config
