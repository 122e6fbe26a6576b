#include "launcher/output/status_text.h"

#include <algorithm>
#include <fstream>
#include <sstream>

#include <fmt/format.h>

#include "launcher/core/faults.h"
#include "launcher/output/own_files.h"
#include "proto/memory_table.h"
#include "proto/names.h"

namespace shardrun::launcher {
namespace {

std::string worker_table(const protocol::JobStatus& status) {
  std::size_t host_width = 4;
  for (const auto& worker : status.workers) host_width = std::max(host_width, worker.host.size());
  const auto row = [&](auto rank, std::string_view host, auto pid, std::string_view phase, auto step) {
    return fmt::format("{:>4}  {:<{}}  {:>7}  {:<10}  {:>7}", rank, host, host_width, pid, phase, step);
  };
  std::string text = row("rank", "host", "pid", "phase", "step") + '\n';
  for (const auto& worker : status.workers) {
    text += row(worker.rank, worker.host, worker.pid, protocol::name(worker.position.phase),
                worker.position.step);
    text += remark_on(worker, status) + '\n';
  }
  return text;
}

std::string consequences_of(const protocol::Fault& fault) {
  return fmt::format("{} ended as a consequence", describe_ranks(fault.consequences));
}

}  // namespace

std::string summary_line(const protocol::JobStatus& status) {
  std::string text = fmt::format("{}{}: step {}", protocol::name(status.state),
                                 status.stopping ? " (stopping)" : "", status.step);
  if (status.total_steps > 0) text += fmt::format("/{}", status.total_steps);
  if (status.loss) text += fmt::format(", loss {:.4f}", *status.loss);
  text += fmt::format(", {} skipped, {}", status.skipped_steps, counted(status.restarts, "restart"));
  if (status.checkpoint_step) text += fmt::format(", checkpoint-{}", *status.checkpoint_step);
  return text;
}

std::string remark_on(const protocol::WorkerStatus& worker, const protocol::JobStatus& status) {
  if (!worker.alive) return "  exited";
  if (std::ranges::binary_search(status.waiting_for, worker.rank)) {
    return fmt::format("  holds the job up; last heard {:.0f} s ago", worker.silent_seconds);
  }
  if (status.straggler && status.straggler->rank == worker.rank) {
    return fmt::format("  straggler: works {:.1f} times as long as the others", status.straggler->slowdown);
  }
  return "";
}

std::string status_report(const protocol::JobStatus& status) {
  std::string text = summary_line(status) + '\n';
  if (!protocol::has_ended(status.state)) {
    text += fmt::format("coordinator: {} (pid {}), writing to {}\n", status.address, status.pid,
                        status.output_dir);
  }
  if (!status.workers.empty()) text += worker_table(status);
  for (const protocol::Fault& fault : status.faults) {
    const bool fatal = status.state == protocol::JobState::kFailed && &fault == &status.faults.back();
    text += fmt::format("{}: {}", fatal ? "failure" : "fault", describe(fault));
    text += fault.consequences.empty() ? "\n" : fmt::format("; {}\n", consequences_of(fault));
  }
  return text;
}

std::string failure_report(const protocol::Fault& fault, const std::string& output_dir) {
  std::string text;
  if (fault.kind != protocol::FaultKind::kBadInput) {
    if (fault.kind == protocol::FaultKind::kOutOfMemory) {
      std::ifstream table(protocol::memory_table_file(output_dir));
      for (std::string line; std::getline(table, line);) text += line + '\n';
    }
    if (fault.rank && !output_dir.empty())
      text += fmt::format("log: {}\n", log_file(log_folder(output_dir), *fault.rank).string());
    std::istringstream tail(fault.log_tail);
    for (std::string line; std::getline(tail, line);) text += fmt::format("  | {}\n", line);
    if (!fault.consequences.empty()) text += consequences_of(fault) + '\n';
  }
  return text + fmt::format("error: {}\n", describe(fault));
}

std::string closing_report(ExitCode code, const protocol::JobStatus& status) {
  if (code == ExitCode::kSucceeded) {
    const std::string skipped =
        status.skipped_steps > 0 ? fmt::format(" ({} skipped)", status.skipped_steps) : "";
    const std::string steps = status.step > 0 ? fmt::format(" {} steps{}", status.step, skipped) : "";
    return fmt::format("finished{}; the results are in {}\n", steps, status.output_dir);
  }
  const char* how = code == ExitCode::kQuit ? "quit without saving" : "stopped";
  if (!status.checkpoint_step) return fmt::format("{}; run the same command again to go on\n", how);
  return fmt::format("{} at step {}; run the same command again to continue from checkpoint-{}\n", how,
                     status.step, *status.checkpoint_step);
}

}  // namespace shardrun::launcher
