#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "launcher/core/events.h"
#include "launcher/core/store.h"
#include "proto/job_status.h"

namespace shardrun::launcher {

struct SpawnOrder {
  int generation = 0;
  std::vector<int> ranks;
  int threads = 1;
  std::filesystem::path log_folder;
};

/// The gRPC side of the coordinator. It has no thread for a waiting call, and no locks: whatever
/// arrives is passed to the host's one thread, from which every method but shut_down must be called.
class Server {
 public:
  class Host {
   public:
    virtual ~Host() = default;

    /// Runs `work` on the host's thread. The only method that is called from other threads.
    virtual void post(std::function<void()> work) = 0;

    /// Returns once the event's actions have been carried out.
    virtual void handle(const Event& event) = 0;
    virtual bool admits(int generation, int rank) const = 0;
    virtual protocol::JobStatus status() const = 0;
    virtual Store& store() = 0;
  };

  /// Listens on a free port of the loopback interface, for callers that have `token`. Throws Error.
  static std::unique_ptr<Server> listen(Host& host, const std::string& token);

  virtual ~Server() = default;

  virtual std::string address() const = 0;

  /// Also ends the streams of earlier generations' workers.
  virtual void spawn(int node, const SpawnOrder& order) = 0;
  virtual void kill_workers() = 0;
  virtual void assign(const protocol::Assignment& assignment) = 0;
  virtual void broadcast(const protocol::Requests& requests) = 0;

  /// Blocks until every call has ended, which needs the host's thread to keep running.
  virtual void shut_down() = 0;
};

}  // namespace shardrun::launcher
