#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "launcher/coordinator/host.h"

namespace grpc {
class Service;
}  // namespace grpc

namespace shardrun::launcher {

struct SpawnOrder {
  int generation = 0;
  std::vector<int> ranks;
  int threads = 1;
  std::filesystem::path log_folder;
};

/// The Workers, Agents and Store services. Its methods are for the host's thread.
class Switchboard {
 public:
  static std::unique_ptr<Switchboard> create(Host& host);

  virtual ~Switchboard() = default;

  virtual std::vector<grpc::Service*> services() = 0;

  /// Also ends the streams of earlier generations' workers.
  virtual void spawn(int node, const SpawnOrder& order) = 0;
  virtual void kill_workers() = 0;
  virtual void assign(const protocol::Assignment& assignment) = 0;
  virtual void broadcast(const protocol::Requests& requests) = 0;

  /// Ends every stream.
  virtual void close() = 0;
};

}  // namespace shardrun::launcher
