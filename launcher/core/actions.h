#pragma once

#include <string>
#include <variant>
#include <vector>

#include "proto/worker_types.h"

namespace shardrun::launcher {

enum class ExitCode { kSucceeded = 0, kFailed = 1, kBadInput = 2, kStopped = 75, kQuit = 130 };

/// Empty the store, and have every agent spawn its ranks.
struct StartGeneration {
  int generation = 0;
};

struct KillWorkers {};

struct Say {
  std::string line;
};

struct EndJob {
  ExitCode code = ExitCode::kSucceeded;
  protocol::Results results;
};

/// Of the protocol's types, an Assignment goes to its rank and Requests to all; the others are for
/// the console and the output folder.
using Action = std::variant<StartGeneration, KillWorkers, protocol::Assignment, protocol::Requests, Say,
                            protocol::Task, protocol::TrainingBegan, protocol::StepMetrics,
                            protocol::Evaluation, protocol::CheckpointSaved, EndJob>;
using Actions = std::vector<Action>;

}  // namespace shardrun::launcher
