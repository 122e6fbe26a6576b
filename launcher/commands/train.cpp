#include "launcher/commands/train.h"

#include <csignal>
#include <cstdlib>
#include <filesystem>

#include <sys/resource.h>
#include <unistd.h>

#include "launcher/agent/inventory.h"
#include "launcher/agent/worker_process.h"
#include "launcher/coordinator/job_runner.h"
#include "proto/worker_process.h"
#include "runtime/base/error.h"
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

/// A job that only evaluates reads no checkpoint, so its figures would pass for those of the folder's run.
void check_evaluation_folder(const config::Job& job) {
  std::error_code ignored;
  if (!job.data.train_file.empty() || !fs::exists(job.output_dir / "metrics.jsonl", ignored) ||
      fs::equivalent(job.model.name_or_path, job.output_dir, ignored))
    return;
  throw InputError(
      "{0} holds a training run, and this job only evaluates {1}. To evaluate that run's model, give {0} as "
      "model_name_or_path; otherwise use another output_dir",
      job.output_dir.string(), job.model.name_or_path);
}

/// gRPC waits for ever for a thread or a socket that it cannot have.
void check_resource_limits(std::size_t workers) {
  const auto require = [](auto resource, rlim_t least, const char* flag, rlim_t unit) {
    rlimit limit{};
    if (::getrlimit(resource, &limit) != 0 || limit.rlim_cur >= least) return;
    throw InputError("`ulimit {}` is {}, which is too low to start a job; raise it to at least {}", flag,
                     limit.rlim_cur / unit, least / unit);
  };
  require(RLIMIT_NOFILE, 64 + 4 * workers, "-n", 1);
  require(RLIMIT_DATA, rlim_t{256} << 20, "-d", 1024);
  require(RLIMIT_AS, rlim_t{1} << 30, "-v", 1024);
}

Launch prepare(protocol::Command command, const std::vector<std::string>& arguments) {
  const config::JobSource source = config::read_job(arguments);
  const config::LaunchConfig wanted = config::resolve_launch(source);
  std::vector<Slot> slots = place_workers(wanted, {take_inventory(wanted.device)});
  const config::Job job = config::resolve(source, {.world_size = static_cast<int>(slots.size())});
  if (command == protocol::Command::kTrain) check_evaluation_folder(job);
  check_resource_limits(slots.size());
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
