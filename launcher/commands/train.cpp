#include "launcher/commands/train.h"

#include <csignal>
#include <cstdlib>
#include <filesystem>

#include <unistd.h>

#include "launcher/agent/inventory.h"
#include "launcher/agent/worker_process.h"
#include "launcher/coordinator/job_runner.h"
#include "proto/worker_process.h"
#include "runtime/config/resolve.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;

/// Holds the logs of a job that keeps nothing.
class ScratchFolder {
 public:
  ScratchFolder() : path_(fs::temp_directory_path() / "shardrun-verify-XXXXXX") {
    if (::mkdtemp(path_.data()) == nullptr) throw_system_error("create " + path_);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  fs::path path() const { return fs::absolute(path_); }

 private:
  std::string path_;
};

/// Until the job runs there is nothing to save or clean up.
void exit_on_stop_signals() {
  for (const int signal : protocol::kStopSignals) {
    std::signal(signal, [](int) { ::_exit(static_cast<int>(ExitCode::kStopped)); });
  }
}

Launch prepare(protocol::Command command, const std::vector<std::string>& arguments) {
  const config::JobSource source = config::read_job(arguments);
  const config::LaunchConfig wanted = config::resolve_launch(source);
  std::vector<Slot> slots = place_workers(wanted, {take_inventory(wanted.device)});
  const config::Job job = config::resolve(source, {.world_size = static_cast<int>(slots.size())});
  return {.plan = {.shared = {.command = command,
                              .zero_stage = job.engine.zero.stage,
                              .precision = job.engine.precision,
                              .job = source},
                   .slots = std::move(slots),
                   .max_restarts = job.launch.max_restarts,
                   .timeouts = {.heartbeat = Seconds(job.launch.heartbeat_timeout_seconds),
                                .step = Seconds(job.launch.step_timeout_seconds)}},
          .worker_program = worker_program(),
          .output_dir = job.output_dir,
          .logging_steps = job.logging_steps,
          .notes = job.notes};
}

}  // namespace

ExitCode launch_job(protocol::Command command, const std::vector<std::string>& arguments) {
  exit_on_stop_signals();
  // A job outlives whoever reads its console, and reports a file that is too large like a full disk.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  Launch launch = prepare(command, arguments);
  if (command == protocol::Command::kTrain) return run_job(launch);

  const ScratchFolder scratch;
  launch.output_dir = scratch.path();
  launch.temporary_output = true;
  launch.plan.max_restarts = 0;
  return run_job(launch);
}

void hand_over_to_worker(const std::string& command, std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), {worker_program().string(), command});
  ::execv(arguments.front().c_str(), c_strings(arguments).data());
  throw_system_error("run " + arguments.front());
}

}  // namespace shardrun::launcher
