#pragma once

#include <csignal>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <sys/types.h>

#include "launcher/agent/output_pump.h"
#include "launcher/core/events.h"
#include "launcher/system/descriptor.h"

namespace shardrun::launcher {

/// The worker's executable: shardrun-worker beside this one, unless SHARDRUN_WORKER names another.
/// Throws Error if it is missing.
std::filesystem::path worker_program();

/// A child that leads its own session, so that a terminal's Ctrl-C reaches only the launcher.
///
/// Note "Lifeline": the child holds the read end of a pipe whose only write end is here. The read end
/// is set to send SIGKILL, in place of SIGIO, to the child's process group. So when this object or
/// this process goes, however it goes, the kernel kills the child and the child's children, even if
/// they are stopped. PR_SET_PDEATHSIG would reach the child alone. The child sets this up itself, while it
/// still has a copy of the write end, so it never runs its command without it.
class WorkerProcess {
 public:
  struct Options {
    /// The first is looked up in PATH.
    std::vector<std::string> command;
    /// Set on top of this process's environment.
    std::map<std::string, std::string> environment;
    /// Gets `banner`, then the child's whole output, appended.
    std::filesystem::path log;
    std::string banner;
    /// If set, it gets the output in place of a log, on a thread of its own; and the child is not one of our
    /// workers, so it starts with every signal as a shell would leave it.
    OutputPump::Sink on_output;
    /// The whole of the child's standard input. If unset, the child shares this process's.
    std::optional<std::string> input = "";
  };

  /// Throws Error.
  explicit WorkerProcess(const Options& options);

  pid_t pid() const { return pid_; }

  /// Signals the child and its group. Does not block.
  void kill(int signal = SIGKILL);

  /// After a signal that can be caught, the child has not exited until its own children have, too: a script
  /// may die of it at once, while the program that it started saves. No SIGCHLD tells of that moment.
  bool is_winding_up() const { return winding_up_; }

  /// What has happened to the child since the last call, if anything. Does not block. An Exit is final.
  std::optional<std::variant<Suspended, protocol::Exit>> poll();

 private:
  std::map<int, Descriptor> open_streams(const Options& options);
  protocol::Position last_position() const;

  std::filesystem::path log_;
  std::int64_t log_start_ = 0;
  std::unique_ptr<OutputPump> pump_;
  Descriptor position_;
  Descriptor lifeline_;
  pid_t pid_ = 0;
  bool winding_up_ = false;
  bool reaped_ = false;
};

}  // namespace shardrun::launcher
