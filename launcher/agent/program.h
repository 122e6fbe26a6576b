#pragma once

#include <map>
#include <string>
#include <vector>

#include "proto/agent_types.h"

namespace shardrun::launcher {

using protocol::Place;
using protocol::Program;

/// Both of a process's streams go to its rank's log; these say which also go to the console.
struct Echo {
  bool out = true;
  bool err = true;
  /// Put before each line.
  std::string prefix;
};

struct Process {
  /// The first is looked up in PATH.
  std::vector<std::string> command;
  /// Set on top of the agent's environment.
  std::map<std::string, std::string> environment;
  Echo echo;
};

/// Called in the agent's process, for each of its ranks in each generation. Throws Error.
Process describe_process(const Program& program, const Place& place);

}  // namespace shardrun::launcher
