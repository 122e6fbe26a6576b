#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "launcher/coordinator/launch.h"

namespace shardrun::launcher {

inline constexpr const char* kDaemonPurpose = "agent";

/// Has an agent started on each of a site's other hosts, by its command or its daemon, and invites it to the
/// job. An elastic job goes on inviting a standing agent that is not with it.
class Starters {
 public:
  /// `host` and `port` are the coordinator's. `on_end` is called on other threads. Throws InputError.
  Starters(const Launch& launch, const std::string& host, int port, const std::string& token,
           const std::function<void(const StarterEnded&)>& on_end);
  /// Gives the agents a moment to leave, and then ends their commands and calls.
  ~Starters();

 private:
  /// Calls `invite`, and if it is `persistent` again and again, after ever longer pauses.
  void start(std::function<void(const std::stop_token&)> invite, bool persistent);

  std::atomic<int> running_ = 0;
  std::vector<std::jthread> threads_;
};

/// Runs `command` with `invitation` as its input, and says how it ended. It is asked every few milliseconds
/// for a signal to pass on, or 0.
std::string run_agent_command(const std::vector<std::string>& command, const std::string& invitation,
                              const std::function<int()>& next_signal);

}  // namespace shardrun::launcher
