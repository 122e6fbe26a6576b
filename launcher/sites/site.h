#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/agent/inventory.h"
#include "launcher/core/actions.h"
#include "runtime/config/cluster_config.h"

namespace shardrun::launcher {

/// The default port of `shardrun agent`, which serves one job after another.
inline constexpr int kDaemonPort = 29600;

/// A host on which the coordinator has an agent started.
struct ListedHost {
  Share share;
  /// Runs `shardrun agent --stdin` there; the coordinator writes to its standard input, and reports its last
  /// lines if it ends early. Empty, with no `daemon`: the host is this one.
  std::vector<std::string> command;
  std::optional<config::Endpoint> daemon;

  bool is_local() const { return command.empty() && !daemon; }
};

/// How a job ended.
struct Ending {
  ExitCode code = ExitCode::kFailed;
  /// The signal, to any of the job's processes, that first asked it to stop; otherwise 0.
  int stop_signal = 0;
  /// It is a training job, and this run of it finished no step.
  bool stood_still = false;
};

/// This process's part in a job.
///
/// With `hosts`, it coordinates, and they are the nodes; `cluster.nnodes` may allow fewer. Otherwise it is
/// one of `cluster.nnodes` agents that the user or a scheduler started. Node rank 0 also coordinates, or
/// without node ranks whichever is first to listen at `cluster.master`. The others find it through its
/// contact file, for which no port need be known, or else at `cluster.master` with the user's secret.
struct Site {
  config::ClusterConfig cluster;
  Share share;
  /// In the order of their ranks.
  std::vector<ListedHost> hosts;
  /// Set on the `hosts` that are not this one, which also take this process's working folder.
  std::map<std::string, std::string> environment;
  /// Applied after that, on this host too.
  std::vector<std::string> exports;
  /// A scheduler merges this process's output with the coordinator's, so it repeats nothing that is said
  /// there.
  bool shares_console = false;
  /// For the rendezvous: the contact file in the output folder, if they have one.
  std::filesystem::path contact_file;
  /// Called in the coordinator's process, once the job has ended and freed its folder, and before the other
  /// nodes hear of it.
  std::function<void(const Ending&)> on_end;
};

/// What the scheduler's environment or the hostfile adds to `cluster`. Throws InputError.
Site find_site(const config::ClusterConfig& cluster, const config::LaunchConfig& launch);

}  // namespace shardrun::launcher
