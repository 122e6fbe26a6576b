#pragma once

#include <filesystem>
#include <optional>
#include <vector>

namespace shardrun {

/// The CPUs that this process may run on. Empty if the kernel does not tell.
std::vector<int> allowed_cpus();

/// A container's limit on CPU time, in cores, from the cgroup files (v1 or v2) under `root`.
std::optional<int> cpu_quota(const std::filesystem::path& root = "/sys/fs/cgroup");

/// The allowed CPUs within the quota, and at least 1.
int usable_cores();

}  // namespace shardrun
