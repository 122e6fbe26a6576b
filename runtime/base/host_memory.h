#pragma once

#include <cstdint>
#include <filesystem>

namespace shardrun {

/// The bytes that this process may borrow for a while, when `processes` on the host all do so at once:
/// half of what the host, its cgroups and its rlimits leave, after room to grow back to its peak.
/// `root` is where /proc and /sys are found.
std::int64_t spare_memory(int processes, const std::filesystem::path& root = "/");

/// The most that each of `processes` on this host could ever have, by its memory, cgroups and rlimits.
std::int64_t memory_limit(int processes, const std::filesystem::path& root = "/");

/// Of this process.
std::int64_t resident_bytes();

}  // namespace shardrun
