#pragma once

#include <memory>

#include "runtime/comm/collectives.h"
#include "runtime/comm/group_options.h"
#include "runtime/comm/link.h"
#include "runtime/comm/runner.h"
#include "runtime/comm/transport.h"

namespace shardrun::comm {

/// `rounds` carries the all-reduces on the host. For tensor collectives, `transport` moves the bytes and
/// `runner` decides on which thread or stream. connect() chooses all three for the device and the hosts.
struct GroupParts {
  /// Null in a world of one.
  std::unique_ptr<Link> rounds;
  std::unique_ptr<Transport> transport;
  std::unique_ptr<Runner> runner;
};

/// Returns Collectives that check and number each call, and pass it on to the parts.
std::unique_ptr<Collectives> make_group(const GroupOptions& options, Activity& activity, GroupParts parts);

}  // namespace shardrun::comm
