#pragma once

#include <memory>
#include <string>

#include "launcher/coordinator/switchboard.h"

namespace shardrun::launcher {

/// The gRPC side of the coordinator. It has no thread for a waiting call, and no locks: whatever
/// arrives is passed to the host's one thread, from which every method but shut_down must be called.
class Server {
 public:
  /// Listens on a free port of the loopback interface, for callers that have `token`. Throws Error.
  static std::unique_ptr<Server> listen(Host& host, const std::string& token);

  virtual ~Server() = default;

  virtual std::string address() const = 0;
  virtual Switchboard& switchboard() = 0;

  /// Blocks until every call has ended, which needs the host's thread to keep running.
  virtual void shut_down() = 0;
};

}  // namespace shardrun::launcher
