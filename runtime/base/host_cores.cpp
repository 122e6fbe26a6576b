#include "runtime/base/host_cores.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <thread>

#include <sched.h>

namespace shardrun {

std::vector<int> allowed_cpus() {
  cpu_set_t allowed;
  std::vector<int> cpus;
  if (::sched_getaffinity(0, sizeof allowed, &allowed) != 0) return cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
  }
  return cpus;
}

std::optional<int> cpu_quota(const std::filesystem::path& root) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(root / "cpu.max") >> quota >> period)) {
    std::ifstream(root / "cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream(root / "cpu/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::ceil(quota / period));
}

int usable_cores() {
  const std::vector<int> cpus = allowed_cpus();
  const auto cores = static_cast<int>(cpus.empty() ? std::thread::hardware_concurrency() : cpus.size());
  return std::max(1, std::min(cores, cpu_quota().value_or(cores)));
}

}  // namespace shardrun
