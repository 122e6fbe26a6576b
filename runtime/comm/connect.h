#pragma once

#include <chrono>
#include <memory>
#include <string>

#include <c10/core/Device.h>

#include "runtime/base/activity.h"
#include "runtime/base/key_value_store.h"
#include "runtime/comm/collectives.h"
#include "runtime/config/job.h"

namespace shardrun::comm {

struct GroupOptions {
  int rank = 0;
  int world_size = 1;
  c10::Device device = c10::kCPU;
  /// kAuto: NCCL on GPUs; on CPUs, shared memory if all ranks share a host, and Gloo otherwise.
  config::Transport transport = config::Transport::kAuto;
  /// The address of this host that Gloo listens on.
  std::string address = "127.0.0.1";
  /// Longer than the coordinator's own, so that it speaks first.
  std::chrono::seconds timeout{1800};
  /// Optional; must outlive the group.
  Activity* activity = nullptr;
};

/// Blocks until every rank has called it. The store must outlive the group.
std::unique_ptr<Collectives> connect(KeyValueStore& store, const GroupOptions& options);

}  // namespace shardrun::comm
