#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/config/launch_config.h"

namespace shardrun::launcher {

/// What one host offers a job.
struct Node {
  std::string host;
  std::string address = "127.0.0.1";
  int cores = 1;
  int gpus = 0;
  /// Why `gpus` is 0.
  std::string no_gpu_reason;
  /// The user's OMP_NUM_THREADS.
  std::optional<int> threads_per_worker;
};

/// Where one rank runs.
struct Slot {
  int node = 0;
  std::string host;
  std::string address;
  int local_rank = 0;
  int local_world_size = 1;
  std::optional<int> gpu;
  int threads = 1;
};

/// One slot for each rank, node by node. Throws InputError.
std::vector<Slot> place_workers(const config::LaunchConfig& launch, const std::vector<Node>& nodes);

}  // namespace shardrun::launcher
