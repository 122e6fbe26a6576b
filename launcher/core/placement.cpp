#include "launcher/core/placement.h"

#include <algorithm>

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
  if (node.gpus > 0 && launch.nproc_per_node > node.gpus) {
    throw InputError(
        "nproc_per_node is {0}, but only {1} GPU{2} visible on {3}; use --nproc_per_node {1}, list more in "
        "CUDA_VISIBLE_DEVICES, or use --device cpu",
        launch.nproc_per_node, node.gpus, node.gpus == 1 ? " is" : "s are", node.host);
  }
  return node.gpus > 0;
}

}  // namespace

std::vector<Slot> place_workers(const config::LaunchConfig& launch, const std::vector<Node>& nodes) {
  std::vector<Slot> slots;
  for (int index = 0; const Node& node : nodes) {
    const bool on_gpus = uses_gpus(launch, node);
    const int one_per_device = on_gpus ? node.gpus : 1;
    const int workers = launch.nproc_per_node > 0 ? launch.nproc_per_node : one_per_device;
    for (int local_rank = 0; local_rank < workers; ++local_rank) {
      // Equal shares, since a step takes as long as its slowest rank.
      slots.push_back({.node = index,
                       .host = node.host,
                       .address = node.address,
                       .local_rank = local_rank,
                       .local_world_size = workers,
                       .gpu = on_gpus ? std::optional(local_rank) : std::nullopt,
                       .threads = node.threads_per_worker.value_or(std::max(1, node.cores / workers))});
    }
    ++index;
  }
  return slots;
}

}  // namespace shardrun::launcher
