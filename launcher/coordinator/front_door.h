#pragma once

#include <string>

#include "launcher/coordinator/launch.h"
#include "launcher/security/credentials.h"

namespace shardrun::launcher {

/// Where a job's coordinator listens, and with what credentials.
struct FrontDoor {
  protocol::Address listen;
  /// The name by which others call it.
  std::string host;
  Credentials credentials;
};

/// A job on one host stays on the loopback interface unless api_address says otherwise. Throws InputError.
FrontDoor choose_front_door(const Launch& launch);

/// Whether any of the job's agents may be in another process.
bool has_remote_agents(const Launch& launch);

}  // namespace shardrun::launcher
