#include "runtime/base/host_memory.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

#include <sys/resource.h>

namespace shardrun {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kUnlimited = std::numeric_limits<std::int64_t>::max();

struct CgroupNames {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* reclaimable;
};

constexpr CgroupNames kCgroup1{"sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
                               "total_inactive_file "};
constexpr CgroupNames kCgroup2{"sys/fs/cgroup", "memory.max", "memory.current", "inactive_file "};

/// Whether what is in use now counts against a limit.
enum class Usage { kCounted, kIgnored };

/// Any ancestor's limit applies, and in a container only the root may be visible.
std::int64_t room_in_cgroup(const fs::path& root, const CgroupNames& names, const fs::path& cgroup,
                            Usage usage) {
  std::int64_t room = kUnlimited;
  for (fs::path level = cgroup.relative_path();; level = level.parent_path()) {
    const fs::path folder = root / names.mount / level;
    if (const auto limit = read_number(folder / names.limit)) {
      const std::int64_t used = read_number(folder / names.usage).value_or(0) -
                                read_number(folder / "memory.stat", names.reclaimable).value_or(0);
      room = std::min(room, *limit - (usage == Usage::kCounted ? std::max<std::int64_t>(used, 0) : 0));
    }
    if (level.empty()) return room;
  }
}

std::int64_t room_in_cgroups(const fs::path& root, Usage usage) {
  std::int64_t room = kUnlimited;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const fs::path cgroup = line.substr(line.find(':', line.find(':') + 1) + 1);
    if (line.starts_with("0::")) room = std::min(room, room_in_cgroup(root, kCgroup2, cgroup, usage));
    if (line.find(":memory:") != std::string::npos)
      room = std::min(room, room_in_cgroup(root, kCgroup1, cgroup, usage));
  }
  return room;
}

std::int64_t room_in_rlimit(int resource, std::int64_t used) {
  rlimit limit{};
  if (::getrlimit(resource, &limit) != 0 || limit.rlim_cur > rlim_t{kUnlimited}) return kUnlimited;
  return static_cast<std::int64_t>(limit.rlim_cur) - used;
}

}  // namespace

std::optional<std::int64_t> read_number(const fs::path& path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(key)) continue;
    std::int64_t number = 0;
    if (!(std::istringstream(line.substr(key.size())) >> number)) return std::nullopt;
    return line.ends_with("kB") ? number * 1024 : number;
  }
  return std::nullopt;
}

std::int64_t spare_memory(int processes, const fs::path& root) {
  const auto own = [&](std::string_view key) {
    return read_number(root / "proc/self/status", key).value_or(0);
  };
  const std::int64_t shared = std::min(read_number(root / "proc/meminfo", "MemAvailable:").value_or(0),
                                       room_in_cgroups(root, Usage::kCounted));
  const std::int64_t room = std::min({shared / processes, room_in_rlimit(RLIMIT_AS, own("VmSize:")),
                                      room_in_rlimit(RLIMIT_DATA, own("VmData:"))});
  // The next forward pass takes back the activations that the last backward pass freed.
  return std::max<std::int64_t>(0, room - (own("VmHWM:") - own("VmRSS:"))) / 2;
}

std::int64_t memory_limit(int processes, const fs::path& root) {
  const std::int64_t shared = std::min(read_number(root / "proc/meminfo", "MemTotal:").value_or(kUnlimited),
                                       room_in_cgroups(root, Usage::kIgnored));
  return std::min({shared / processes, room_in_rlimit(RLIMIT_AS, 0), room_in_rlimit(RLIMIT_DATA, 0)});
}

std::int64_t resident_bytes() { return read_number("/proc/self/status", "VmRSS:").value_or(0); }

}  // namespace shardrun
