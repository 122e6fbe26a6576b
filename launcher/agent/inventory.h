#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "launcher/core/placement.h"
#include "runtime/config/launch_config.h"

namespace shardrun::launcher {

/// The version of this program.
std::string version();

/// The part of its host that one agent gives to a job.
struct Share {
  /// The host's name in reports. If empty, the host name is used.
  std::string name;
  /// How many workers it runs. If 0, nproc_per_node decides.
  int workers = 0;
  /// Indices among the visible GPUs, if there are any, to which CUDA_VISIBLE_DEVICES is narrowed. Empty: all.
  std::vector<int> devices;
  /// The agent is one of a scheduler's several tasks on its host. Those with the same name make one node, in
  /// which local ranks run on, and whose GPUs and cores are divided among them.
  bool is_task = false;
};

/// What this host offers. Forks and sets the environment, so call it before any thread starts. Throws
/// InputError.
Node take_inventory(config::DeviceChoice device, const Share& share);

/// The value of CUDA_VISIBLE_DEVICES that leaves `devices` of those in `visible`, which is null if it is not
/// set. Throws InputError.
std::string select_devices(const char* visible, const std::vector<int>& devices);

struct GpuCount {
  int gpus = 0;
  /// Why `gpus` is 0.
  std::string reason;
  /// Their UUIDs, if the driver tells them.
  std::vector<std::string> ids;
};

/// Asks the CUDA driver in `library`, which applies CUDA_VISIBLE_DEVICES in all its forms. A child
/// process does the asking; if it hangs, crashes or finds the driver broken, this throws InputError.
GpuCount count_gpus(const std::string& library, std::chrono::milliseconds patience);

}  // namespace shardrun::launcher
