#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>

#include "launcher/core/placement.h"
#include "runtime/config/launch_config.h"

namespace shardrun::launcher {

std::string host_name();

/// What this host offers. Forks, so call it before any thread starts. Throws InputError.
Node take_inventory(config::DeviceChoice device);

struct GpuCount {
  int gpus = 0;
  /// Why `gpus` is 0.
  std::string reason;
};

/// Asks the CUDA driver in `library`, which applies CUDA_VISIBLE_DEVICES in all its forms. A child
/// process does the asking; if it hangs, crashes or finds the driver broken, this throws InputError.
GpuCount count_gpus(const std::string& library, std::chrono::milliseconds patience);

/// A container's limit on CPU time, in cores, from the cgroup files (v1 or v2) under `root`.
std::optional<int> cpu_quota(const std::filesystem::path& root);

}  // namespace shardrun::launcher
