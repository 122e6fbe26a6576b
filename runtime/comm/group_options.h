#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <optional>
#include <string>

#include <c10/core/Device.h>

#include "runtime/base/activity.h"
#include "runtime/config/launch_config.h"

namespace shardrun::comm {

/// A group on GPUs keeps up to two buffers of this size on each.
inline constexpr std::int64_t kDeviceStagingBytes = 64 << 20;

struct GroupOptions {
  int rank = 0;
  int world_size = 1;
  c10::Device device = c10::kCPU;
  /// kAuto: NCCL on GPUs; on CPUs, shared memory if all ranks share a host, and Gloo otherwise.
  config::Transport transport = config::Transport::kAuto;
  /// The address of this host that Gloo listens on.
  std::string address = "127.0.0.1";
  /// How long to wait for a peer. It should exceed the coordinator's timeout, whose message says more.
  std::chrono::seconds timeout{1800};
  /// Optional; must outlive the group.
  Activity* activity = nullptr;
  /// Called on another thread when a collective fails on the GPU. This rank may by then be waiting for the
  /// device anywhere, and would never return, so the process then ends with status 1. By default it prints.
  std::function<void(const std::exception&)> report_fault;
  /// For shared memory: whether tensor collectives run on a thread of their own, beside the caller's
  /// work. By default they do if LibTorch has more than one thread. Ranks may differ.
  std::optional<bool> overlap;
  /// Ranks with different values are taken to be on different hosts. If empty, host_identity() is used.
  std::string host;
};

}  // namespace shardrun::comm
