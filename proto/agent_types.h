#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

/// The messages of agents.proto as plain types.
namespace shardrun::protocol {

/// What one agent offers a job.
struct Node {
  std::string host;
  /// Its end of the connection to the coordinator, or the user's local_addr.
  std::string address = "127.0.0.1";
  int cores = 1;
  int gpus = 0;
  /// Why `gpus` is 0.
  std::string no_gpu_reason;
  /// The user's OMP_NUM_THREADS.
  std::optional<int> threads_per_worker;
  /// How many workers it runs, or 0 for as many as the job says.
  int workers = 0;
  /// One of a scheduler's tasks; those on one host make one node of the job.
  bool is_task = false;
  /// The UUIDs of its GPUs, if the driver tells them.
  std::vector<std::string> gpu_ids;
  /// The CPUs that it may use, and the running kernel's id. Agents with the same id share one machine.
  std::vector<int> cpus;
  std::string kernel_id;
  /// The other end of that connection. Empty for the agent in the coordinator's process.
  std::string coordinator_address;
  /// The agent answers each connection to this port with `badge`, a random text, so that a peer can check
  /// that it has reached this very agent.
  int beacon_port = 0;
  std::string badge;
};

/// The first message of an agent that asks to join a job.
struct Application {
  Node node;
  std::optional<int> node_rank;
  std::string job_id;
  std::string version;
  bool runs_program = false;
  /// It is in another process than the coordinator, so it needs a lease. See the note "Leases".
  bool remote = false;
  /// Why the node cannot take part, if it has come only to say so.
  std::string setup_error;
};

/// An agent that another must be able to reach.
struct Peer {
  int agent = 0;
  std::string host;
  std::string address;
  int port = 0;
  std::string badge;
};

/// The files and folders that an agent must be able to see.
struct Sights {
  std::vector<std::filesystem::path> inputs;
  /// Unless it is empty: a folder to write to, in which the file `marker` holds `mark`.
  std::filesystem::path output_dir;
  std::filesystem::path marker;
  std::string mark;
};

/// What an agent must check before the job starts. `round` tells a repeated check from an earlier one.
struct Check {
  int round = 0;
  std::vector<Peer> peers;
  Sights sights;
};

/// Something that a preflight found wrong.
struct Finding {
  std::string problem;
  /// The agent that could not be reached, if that is the problem.
  std::optional<int> peer;
};

/// An agent's answer to a Check.
struct Checked {
  int round = 0;
  std::vector<Finding> findings;
};

/// What `shardrun run` runs. An agent that was started with a command line has its own; the others get the
/// coordinator's.
struct Program {
  std::vector<std::string> command;
  /// The index in the command at which --local_rank=N goes, if it does.
  std::optional<int> local_rank_at;
  /// Set for every rank.
  std::map<std::string, std::string> variables;
  /// A folder that goes before the node's own PYTHONPATH.
  std::string python_folder;
  /// Where errors are recorded on a node that has this folder, and how their files' names begin on the
  /// others.
  std::filesystem::path error_folder;
  std::string error_stem;
  /// The stop signals that the user has added.
  std::vector<int> signals;
  std::string line_prefix;
  /// These are the flags of the same names.
  std::string redirects;
  std::string tee;
  std::string local_ranks_filter;
  bool virtual_local_rank = false;
};

/// One rank's place in a generation.
struct Place {
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;
  int local_world_size = 1;
  /// The rank of its node, and the number of nodes.
  int group_rank = 0;
  int group_world_size = 1;
  /// The index among the GPUs that its agent sees.
  std::optional<int> gpu;
  /// Its share of the cores, or the user's OMP_NUM_THREADS.
  int threads = 1;
  int generation = 0;
  /// How many restarts faults have caused. One for a change of nodes does not count.
  int restarts = 0;
  /// `restarts` plus the number that are left.
  int max_restarts = 0;
  /// Rank 0's host, and a port that is free there and new in each generation.
  std::string master_addr;
  int master_port = 0;
  /// The address at which the other ranks reach this one.
  std::string address;
};

/// A piece of a program's output: as it goes to its rank's log, and to the coordinator's console.
struct Output {
  int rank = 0;
  std::string log;
  std::string out;
  std::string err;
};

}  // namespace shardrun::protocol
