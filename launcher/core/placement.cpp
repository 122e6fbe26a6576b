#include "launcher/core/placement.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <set>

#include "runtime/base/error.h"

namespace shardrun::launcher {
namespace {

bool uses_gpus(const config::LaunchConfig& launch, const Node& node) {
  if (launch.device == config::DeviceChoice::kCpu) return false;
  if (node.gpus == 0 && launch.device == config::DeviceChoice::kCuda) {
    throw InputError("device is cuda, but {} has no usable GPU: {}; use --device cpu or auto", node.host,
                     node.no_gpu_reason);
  }
  if (node.gpus == 0 && launch.collectives == config::Transport::kNccl) {
    throw InputError("collectives is nccl, but {} has no usable GPU: {}; use --collectives auto", node.host,
                     node.no_gpu_reason);
  }
  return node.gpus > 0;
}

bool all_use_gpus(const config::LaunchConfig& launch, const std::vector<Node>& nodes) {
  const bool on_gpus = uses_gpus(launch, nodes.front());
  for (const Node& node : nodes) {
    if (uses_gpus(launch, node) == on_gpus) continue;
    const auto [with, without] =
        on_gpus ? std::pair(&nodes.front(), &node) : std::pair(&node, &nodes.front());
    throw InputError(
        "{} has GPUs, but {} has none: {}; leave it out, or use --device cpu (for `run`, an empty "
        "CUDA_VISIBLE_DEVICES)",
        with->host, without->host, without->no_gpu_reason);
  }
  return on_gpus;
}

/// 0: one for each device.
int workers_asked_of(const config::LaunchConfig& launch, const Node& node) {
  return node.workers > 0 ? node.workers : launch.nproc_per_node;
}

/// The first of the node's GPUs that no other agent has. Agents on one host may see the same ones, under
/// different indices.
std::vector<std::optional<int>> take_gpus(const Node& node, int wanted, std::set<std::string>& taken) {
  if (wanted > node.gpus) {
    // For scripts/test-gpu, which also makes NCCL take each rank for a host of its own.
    if (std::getenv("SHARDRUN_TEST_SHARE_GPUS") != nullptr) return std::vector<std::optional<int>>(wanted, 0);
    throw InputError(
        "nproc_per_node is {0}, but only {1} GPU{2} visible on {3}; use --nproc_per_node {1}, list more in "
        "CUDA_VISIBLE_DEVICES, or use --device cpu",
        wanted, node.gpus, node.gpus == 1 ? " is" : "s are", node.host);
  }
  std::vector<std::optional<int>> gpus;
  for (int index = 0; index < node.gpus && (wanted == 0 || std::ssize(gpus) < wanted); ++index) {
    if (index >= std::ssize(node.gpu_ids) || taken.insert(node.gpu_ids[index]).second)
      gpus.emplace_back(index);
  }
  if (std::ssize(gpus) < std::max(wanted, 1)) {
    throw InputError(
        "{} has more workers than GPUs: another agent there has those that this one sees; start fewer, or "
        "give each its own CUDA_VISIBLE_DEVICES",
        node.host);
  }
  return gpus;
}

/// Equal shares, since a step takes as long as its slowest rank. Agents whose affinities overlap divide them.
std::vector<int> share_cores(const std::vector<Node>& nodes, const std::vector<int>& workers) {
  std::map<std::pair<std::string, int>, int> workers_on_cpu;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    for (const int cpu : nodes[i].cpus) workers_on_cpu[{nodes[i].kernel_id, cpu}] += workers[i];
  }
  std::vector<int> threads;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    const Node& node = nodes[i];
    int share = node.cores / workers[i];
    // The small start keeps a sum such as three thirds from being rounded down to 0.
    double of_affinity = 1e-6;
    for (const int cpu : node.cpus) of_affinity += 1.0 / workers_on_cpu[{node.kernel_id, cpu}];
    if (!node.cpus.empty()) share = std::min(share, static_cast<int>(of_affinity));
    threads.push_back(node.threads_per_worker.value_or(std::max(1, share)));
  }
  return threads;
}

/// The agents of each node, by index.
std::vector<std::vector<int>> group(const std::vector<Node>& nodes) {
  std::vector<std::vector<int>> groups;
  std::map<std::string, std::size_t> group_of_host;
  for (int index = 0; const Node& node : nodes) {
    const std::size_t at =
        node.is_task ? group_of_host.try_emplace(node.host, groups.size()).first->second : groups.size();
    if (at == groups.size()) groups.emplace_back();
    groups[at].push_back(index++);
  }
  return groups;
}

}  // namespace

std::vector<Slot> place_workers(const config::LaunchConfig& launch, const std::vector<Node>& nodes) {
  const bool on_gpus = all_use_gpus(launch, nodes);
  std::set<std::string> taken;
  std::vector<std::vector<std::optional<int>>> devices;
  std::vector<int> workers;
  for (const Node& node : nodes) {
    const int wanted = workers_asked_of(launch, node);
    devices.push_back(on_gpus ? take_gpus(node, wanted, taken)
                              : std::vector<std::optional<int>>(std::max(1, wanted)));
    workers.push_back(static_cast<int>(devices.back().size()));
  }
  const std::vector<int> threads = share_cores(nodes, workers);
  const std::vector<std::string> addresses = advertised_addresses(nodes);

  std::vector<Slot> slots;
  for (int group_rank = 0; const std::vector<int>& agents : group(nodes)) {
    int local_world_size = 0;
    for (const int agent : agents) local_world_size += workers[agent];
    for (int local_rank = 0; const int agent : agents) {
      for (const std::optional<int>& gpu : devices[agent]) {
        slots.push_back({.agent = agent,
                         .host = nodes[agent].host,
                         .address = addresses[agent],
                         .group_rank = group_rank,
                         .local_rank = local_rank++,
                         .local_world_size = local_world_size,
                         .gpu = gpu,
                         .threads = threads[agent]});
      }
    }
    ++group_rank;
  }
  return slots;
}

std::vector<std::string> advertised_addresses(const std::vector<Node>& nodes) {
  const auto outsider = std::ranges::find_if(nodes, [](const Node& node) {
    return !node.coordinator_address.empty() && !is_loopback(node.coordinator_address);
  });
  std::vector<std::string> addresses;
  for (const Node& node : nodes) {
    const bool beside_coordinator = node.coordinator_address.empty() || is_loopback(node.coordinator_address);
    const bool knows_no_better = outsider != nodes.end() && beside_coordinator && is_loopback(node.address);
    addresses.push_back(knows_no_better ? outsider->coordinator_address : node.address);
  }
  return addresses;
}

bool is_loopback(const std::string& address) { return address.starts_with("127.") || address == "::1"; }

std::string counted(std::size_t count, const std::string& noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace shardrun::launcher
