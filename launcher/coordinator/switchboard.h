#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <shardrun/v1/agents.grpc.pb.h>

#include "launcher/coordinator/served_job.h"
#include "launcher/core/actions.h"
#include "launcher/core/leases.h"

namespace shardrun::launcher {

/// The Workers, Agents and Store services. Its methods are for the job's thread.
class Switchboard {
 public:
  struct Options {
    /// Given to the agents that are welcomed.
    std::string token;
    Seconds lease{10};
    protocol::Sights sights;
    std::filesystem::path log_folder;
    std::function<void(const protocol::Output&)> on_output;
  };

  Switchboard(ServedJob& job, Options options);

  std::vector<grpc::Service*> services() {
    return {workers_service_.get(), agents_service_.get(), store_service_.get()};
  }

  // An order for an agent or a worker that is gone is dropped.
  void send(const Welcome& welcome);
  void send(const Dismiss& dismiss);
  void send(const CheckNode& check);
  /// Also ends the streams of earlier generations' workers.
  void send(const StartGeneration& start);
  void send(const KillWorkers& kill);
  void send(const protocol::Assignment& assignment);
  void send(const protocol::Requests& requests);

  /// Tells the job of the leases that have ended, and reads on from the agents that the console held up.
  void tick();

  /// Ends every stream. The agents, and any that come later, get the exit code and the job's last words.
  void close(ExitCode code, const std::string& last_words);

 private:
  class WorkerStream;
  class AgentStream;
  class WorkersService;
  class AgentsService;

  AgentStream* find(int agent);

  ServedJob& job_;
  const Options options_;
  /// The only state that gRPC's threads change.
  Leases leases_{options_.lease};
  /// By rank, and by the agent's number.
  std::map<int, WorkerStream*> workers_;
  std::map<int, AgentStream*> agents_;
  int agents_seen_ = 0;
  /// The workers have been told to end, so a slow console may not hold them up.
  bool hurried_ = false;
  /// Set once the job has ended.
  std::optional<v1::AgentOrder> farewell_;
  const std::unique_ptr<grpc::Service> workers_service_, agents_service_, store_service_;
};

}  // namespace shardrun::launcher
