#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "launcher/security/credentials.h"
#include "proto/channel.h"

namespace grpc {
class Server;
class Service;
}  // namespace grpc

namespace shardrun::launcher {

/// A gRPC server with TLS, limits, reflection and the health service. It refuses a call that lacks the
/// token before a service sees it, so the services check nothing.
class Listener {
 public:
  /// Port 0 is any free one. The services must outlive it. Throws InputError if the address cannot be
  /// had, and Error rather than listen off the loopback interface without TLS.
  Listener(const protocol::Address& address, const Credentials& credentials,
           const std::vector<grpc::Service*>& services);
  ~Listener();

  /// Where this host's processes reach it: the port is the real one, and a wildcard becomes 127.0.0.1.
  const protocol::Address& address() const { return address_; }

  /// Cancels the calls that are still there after `grace`, and blocks until all have ended.
  void shut_down(std::chrono::milliseconds grace = std::chrono::milliseconds(200));

 private:
  protocol::Address address_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace shardrun::launcher
