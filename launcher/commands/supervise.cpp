#include "launcher/commands/supervise.h"

#include "launcher/coordinator/launch.h"
#include "launcher/output/output_folder.h"
#include "launcher/output/own_files.h"
#include "launcher/output/scratch_folder.h"

namespace shardrun::launcher {

Ending supervise(const ProgramJob& job) {
  prepare_signals();
  Launch launch{.plan = {.launch = job.launch,
                         .size = [&](int) { return Sizing{.notes = job.notes}; },
                         .shutdown = Seconds(job.shutdown_seconds)},
                .site = job.site,
                .program = job.program};
  if (!job.log_dir.empty()) {
    launch.output_dir = std::filesystem::absolute(job.log_dir);
    launch.plan.shared.checkpoint = checkpoint_to_resume(launch.output_dir, job.program.command);
    if (launch.site.contact_file.empty()) launch.site.contact_file = ControlFiles(launch.output_dir).contact;
    return take_part(std::move(launch));
  }
  ScratchFolder scratch("run");
  launch.output_dir = scratch.path();
  launch.temporary_output = true;
  const Ending ending = take_part(std::move(launch));
  // The console's last lines point into it after a failure, and after a program has reported steps.
  if (ending.code == ExitCode::kFailed || std::filesystem::exists(scratch.path() / kMetricsFile))
    scratch.keep();
  return ending;
}

}  // namespace shardrun::launcher
