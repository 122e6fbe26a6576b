#pragma once

#include <filesystem>
#include <memory>
#include <string>

namespace shardrun::launcher {

/// Spawns, watches and kills one node's workers on a coordinator's orders, which it takes over gRPC.
/// It works on threads of its own. Its workers die when it is destroyed or loses the coordinator.
class Agent {
 public:
  struct Options {
    /// The coordinator's.
    std::string address;
    std::string token;
    int node = 0;
    std::filesystem::path worker_program;
  };

  static std::unique_ptr<Agent> start(Options options);

  virtual ~Agent() = default;
};

}  // namespace shardrun::launcher
