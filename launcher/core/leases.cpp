#include "launcher/core/leases.h"

#include <algorithm>

namespace shardrun::launcher {

void Leases::grant(int agent, Seconds now) {
  const std::lock_guard lock(mutex_);
  leases_.emplace(agent, Lease{now + length_});
}

bool Leases::renew(int agent, Seconds now) {
  const std::lock_guard lock(mutex_);
  const auto lease = leases_.find(agent);
  if (lease == leases_.end() || lease->second.revoked) return false;
  lease->second.ends_at = std::max(lease->second.ends_at, now + length_);
  return true;
}

void Leases::revoke(int agent) {
  const std::lock_guard lock(mutex_);
  if (const auto lease = leases_.find(agent); lease != leases_.end()) lease->second.revoked = true;
}

std::vector<int> Leases::expire(Seconds now) {
  const std::lock_guard lock(mutex_);
  std::vector<int> ended;
  for (const auto& [agent, lease] : leases_) {
    if (now >= lease.ends_at) ended.push_back(agent);
  }
  for (const int agent : ended) leases_.erase(agent);
  return ended;
}

}  // namespace shardrun::launcher
