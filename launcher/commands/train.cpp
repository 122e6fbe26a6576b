#include "launcher/commands/train.h"

#include <cstdlib>
#include <filesystem>

#include <unistd.h>

#include "launcher/agent/worker_process.h"
#include "launcher/commands/output_check.h"
#include "launcher/coordinator/launch.h"
#include "launcher/output/output_folder.h"
#include "launcher/system/this_host.h"
#include "runtime/base/error.h"
#include "runtime/config/resolve.h"
#include "runtime/config/source.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;

/// The output folder of a job that was given none. Only its owner can enter it.
class ScratchFolder {
 public:
  explicit ScratchFolder(const std::string& command)
      : path_(fs::temp_directory_path() / ("shardrun-" + command + "-XXXXXX")) {
    if (::mkdtemp(path_.data()) == nullptr) throw_system_error("create " + path_);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    if (!keep_ || fs::is_empty(path_, ignored)) fs::remove_all(path_, ignored);
  }

  fs::path path() const { return fs::absolute(path_); }
  void keep() { keep_ = true; }

 private:
  std::string path_;
  bool keep_ = false;
};

/// The files and folders of this host that the workers read.
std::vector<fs::path> inputs_of(const config::Job& job) {
  std::vector<fs::path> inputs = {job.model.name_or_path, job.model.config_name, job.model.tokenizer_name,
                                  job.data.dataset.name, job.data.chat.template_path};
  // A run that has saved may have pruned the checkpoint that it began from.
  if (fs::exists(job.save.resume_from)) inputs.push_back(job.save.resume_from);
  for (const config::DataFiles* files :
       {&job.data.train_file, &job.data.validation_file, &job.data.test_file})
    inputs.insert(inputs.end(), files->paths.begin(), files->paths.end());
  // The others are not given, or are names on the hub.
  std::erase_if(inputs, [](const fs::path& path) { return !path.is_absolute(); });
  return inputs;
}

/// Only this node may lack a file, and then the coordinator would wait for it.
config::PartialJob read_job_or_report(const std::vector<std::string>& arguments) {
  config::PartialJob job = config::read_partial_job(arguments);
  if (job.problem.empty()) return job;
  Launch launch;
  try {
    launch.site = find_site(config::resolve_cluster(job.source), config::resolve_launch(job.source));
    launch.site.contact_file = ControlFiles(config::unpack(job.source).text("output_dir")).contact;
  } catch (const Error&) {
    throw InputError("{}", job.problem);
  }
  report_setup_error(launch, job.problem);
  throw InputError("{}", job.problem);
}

Launch prepare(protocol::Command command, const std::vector<std::string>& arguments) {
  const config::PartialJob read = read_job_or_report(arguments);
  const config::JobSource& source = read.source;
  // The world size is not known yet, so a global batch stands in for the one that must fit it.
  const config::Job job = config::resolve(source, {.resumed_global_batch = 1});
  if (command == protocol::Command::kTrain) check_output_dir(job, read.files);
  const auto size = [source](int world_size) {
    const config::Job sized = config::resolve(source, {.world_size = world_size});
    return Sizing{sized.batch.global, sized.notes};
  };
  // Without the type's name, GCC 14 destroys the plan twice when find_site throws.
  return {.plan = JobPlan{.shared = {.command = command,
                                     .zero_stage = job.engine.zero.stage,
                                     .precision = job.engine.precision,
                                     .job = source},
                          .launch = job.launch,
                          .size = size},
          .site = find_site(config::resolve_cluster(source), job.launch),
          .output_dir = job.output_dir,
          .inputs = inputs_of(job),
          .logging_steps = job.logging_steps,
          .trackers = job.trackers};
}

ExitCode run_in(const fs::path& output_dir, Launch launch) {
  launch.output_dir = output_dir;
  if (launch.site.contact_file.empty()) launch.site.contact_file = ControlFiles(output_dir).contact;
  return take_part(std::move(launch)).code;
}

/// Verifying keeps no files. Several nodes need a folder that they all see, and find one beside output_dir.
ExitCode verify(Launch launch) {
  launch.temporary_output = true;
  launch.trackers.clear();
  launch.plan.launch.max_restarts = 0;
  Site& site = launch.site;
  site.on_end = nullptr;
  if (site.hosts.empty() && site.cluster.agents.empty() &&
      site.cluster.nnodes.value_or(config::NodeRange()).max == 1) {
    const ScratchFolder scratch("verify");
    return run_in(scratch.path(), std::move(launch));
  }
  const fs::path folder =
      launch.output_dir.parent_path() / (".shardrun-verify-" + launch.output_dir.filename().string());
  site.on_end = [folder](const Ending&) { fs::remove_all(folder); };
  return run_in(folder, std::move(launch));
}

}  // namespace

ExitCode launch_job(protocol::Command command, const std::vector<std::string>& arguments) {
  prepare_signals();
  const Launch launch = prepare(command, arguments);
  return command == protocol::Command::kTrain ? run_in(launch.output_dir, launch) : verify(launch);
}

ExitCode supervise(Launch launch) {
  prepare_signals();
  if (const fs::path log_dir = launch.output_dir; !log_dir.empty()) {
    launch.plan.shared.checkpoint = checkpoint_to_resume(log_dir, launch.program->command);
    return run_in(log_dir, std::move(launch));
  }
  ScratchFolder scratch("run");
  launch.output_dir = scratch.path();
  launch.temporary_output = true;
  const ExitCode code = take_part(std::move(launch)).code;
  // The console's last lines point into it after a failure, and after a program has reported steps.
  if (code == ExitCode::kFailed || fs::exists(scratch.path() / kMetricsFile)) scratch.keep();
  return code;
}

void hand_over_to_worker(const std::string& command, std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), {worker_program().string(), command});
  ::execv(arguments.front().c_str(), c_strings(arguments).data());
  throw_system_error("run " + arguments.front());
}

}  // namespace shardrun::launcher
