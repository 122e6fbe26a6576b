#pragma once

#include <optional>
#include <string>
#include <vector>

#include "proto/agent_types.h"
#include "runtime/config/launch_config.h"

namespace shardrun::launcher {

using protocol::Node;

/// Where one rank runs.
struct Slot {
  int agent = 0;
  std::string host;
  std::string address;
  /// Its node's number. The tasks of one host make one node.
  int group_rank = 0;
  int local_rank = 0;
  int local_world_size = 1;
  /// The index among the GPUs that its agent sees.
  std::optional<int> gpu;
  int threads = 1;
};

/// One slot for each rank, node by node, with an index into `nodes` as its agent. No GPU is given twice.
/// Throws InputError.
std::vector<Slot> place_workers(const config::LaunchConfig& launch, const std::vector<Node>& nodes);

/// The address at which the others reach each of `nodes`. An agent on the coordinator's host may know only a
/// loopback address, and then gets the one at which the other hosts reached the coordinator.
std::vector<std::string> advertised_addresses(const std::vector<Node>& nodes);

/// For a numeric address.
bool is_loopback(const std::string& address);

/// "1 node", "2 nodes".
std::string counted(std::size_t count, const std::string& noun);

}  // namespace shardrun::launcher
