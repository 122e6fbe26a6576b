#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "launcher/core/events.h"

namespace shardrun::launcher {

/// Note "Leases": a remote agent may keep workers only while it holds a lease. The agent counts the lease's
/// length from when it sent a renewal, and ends its workers before that time is up; the coordinator counts it
/// from when the renewal arrived. So when a lease ends here, that agent's workers are dead, whatever became
/// of the network, and the next generation cannot race them.
///
/// It is safe from any thread, so that a coordinator that waits for a disk or a terminal still renews leases.
class Leases {
 public:
  explicit Leases(Seconds length) : length_(length) {}

  void grant(int agent, Seconds now);
  /// Returns whether the agent still has a lease that can be renewed.
  bool renew(int agent, Seconds now);
  /// Lets the lease run out.
  void revoke(int agent);
  /// The agents whose leases have ended since the last call.
  std::vector<int> expire(Seconds now);

 private:
  struct Lease {
    Seconds ends_at;
    bool revoked = false;
  };

  const Seconds length_;
  std::mutex mutex_;
  std::map<int, Lease> leases_;
};

}  // namespace shardrun::launcher
