#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>

namespace shardrun {

/// The number after `key`, on the first line that starts with it, in a file of /proc or /sys. One in kB is
/// returned in bytes.
std::optional<std::int64_t> read_number(const std::filesystem::path& path, std::string_view key = "");

/// The bytes that this process may borrow for a while, when `processes` on the host all do so at once:
/// half of what the host, its cgroups and its rlimits leave, after room to grow back to its peak.
/// `root` is where /proc and /sys are found.
std::int64_t spare_memory(int processes, const std::filesystem::path& root = "/");

/// The most that each of `processes` on this host could ever have, by its memory, cgroups and rlimits.
std::int64_t memory_limit(int processes, const std::filesystem::path& root = "/");

/// The memory that this process has in RAM now.
std::int64_t resident_bytes();

}  // namespace shardrun
