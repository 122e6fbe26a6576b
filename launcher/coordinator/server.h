#pragma once

#include <memory>
#include <vector>

#include <grpcpp/impl/service_type.h>

#include "launcher/api/journal.h"
#include "launcher/api/narrator.h"
#include "launcher/coordinator/served_job.h"
#include "launcher/security/listener.h"

namespace shardrun::launcher {

/// The coordinator's gRPC server, with the Job service. Every method but shut_down is for the job's thread.
class Server {
 public:
  /// As Listener. The `others` are served beside the Job service, and must outlive the server.
  Server(ServedJob& job, const protocol::Address& address, const Credentials& credentials,
         std::vector<grpc::Service*> others);

  /// Where this host's processes reach it.
  const protocol::Address& address() const { return listener_.address(); }

  /// Tells those who watch the job of an action that has been carried out.
  void observe(const Action& action) { narrator_.observe(action); }
  /// Tells them that the job has ended.
  void close() { narrator_.end(); }

  /// Blocks until every call has ended, which needs the job's thread to keep running. Agents and watchers get
  /// a moment to read their last messages.
  void shut_down() { listener_.shut_down(std::chrono::seconds(2)); }

 private:
  Journal journal_;
  Narrator narrator_;
  std::unique_ptr<grpc::Service> service_;
  Listener listener_;
};

}  // namespace shardrun::launcher
