#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "launcher/agent/agent.h"
#include "launcher/agent/worker_process.h"

namespace shardrun::launcher {

/// What the ranks of one agent and generation share.
struct RankContext {
  const AgentOptions& agent;
  std::string coordinator;
  std::string token;
  /// Our own workers write their logs there.
  std::filesystem::path log_folder;
  /// A program's output goes to the coordinator, so that its nodes need share no folder. Called on any
  /// thread.
  std::function<void(const protocol::Output&)> ship;
};

/// How to start a rank: as one of our workers, or as the agent's program. Throws Error.
WorkerProcess::Options rank_process(const RankContext& context, const protocol::Place& place);

}  // namespace shardrun::launcher
