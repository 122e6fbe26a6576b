#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace shardrun::launcher {

/// What `shardrun run` runs. An agent that was started with a command line has its own; the others get the
/// coordinator's.
struct Program {
  std::vector<std::string> command;
  /// Whatever else describe_process needs.
  std::map<std::string, std::string> options;
};

/// One rank's place in a generation.
struct Place {
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;
  int local_world_size = 1;
  /// Its node's.
  int group_rank = 0;
  int group_world_size = 1;
  /// The index among the GPUs that its agent sees.
  std::optional<int> gpu;
  /// Its share of the cores, or the user's OMP_NUM_THREADS.
  int threads = 1;
  int generation = 0;
  /// The generations that faults caused, which a change of nodes is not.
  int restarts = 0;
  /// Rank 0's host, and a port that is free there and new in each generation.
  std::string master_addr;
  int master_port = 0;
};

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
