#pragma once

#include <memory>
#include <vector>

#include "launcher/coordinator/served_job.h"
#include "launcher/core/actions.h"
#include "launcher/security/credentials.h"

namespace grpc {
class Service;
}  // namespace grpc

namespace shardrun::launcher {

/// The coordinator's gRPC server, with the Job service. Every method but shut_down is for the job's thread.
class Server {
 public:
  /// As Listener. The `others` are served beside the Job service, and must outlive the server.
  static std::unique_ptr<Server> listen(ServedJob& job, const protocol::Address& address,
                                        const Credentials& credentials, std::vector<grpc::Service*> others);

  virtual ~Server() = default;

  /// Where this host's processes reach it.
  virtual const protocol::Address& address() const = 0;

  /// Tells those who watch the job of an action that has been carried out.
  virtual void observe(const Action& action) = 0;
  /// Tells them that the job has ended.
  virtual void close() = 0;

  /// Blocks until every call has ended, which needs the job's thread to keep running.
  virtual void shut_down() = 0;
};

}  // namespace shardrun::launcher
