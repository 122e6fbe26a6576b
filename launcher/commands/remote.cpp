#include "launcher/commands/remote.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <set>
#include <thread>
#include <utility>

#include <fmt/ranges.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "launcher/api/status_screen.h"
#include "launcher/commands/target.h"
#include "launcher/core/faults.h"
#include "launcher/output/console.h"
#include "launcher/output/folder_claim.h"
#include "launcher/output/records.h"
#include "launcher/output/status_text.h"
#include "launcher/system/this_host.h"
#include "proto/names.h"
#include "runtime/base/error.h"
#include "runtime/base/text.h"

namespace shardrun::launcher {
namespace {

using namespace std::chrono_literals;
using protocol::has_ended;
using protocol::JobStatus;

constexpr auto kWatchInterval = 1s;
constexpr auto kPollInterval = 100ms;

void print(std::string_view text) { print_now(stdout, text); }

JobStatus await(Target& job, JobStatus status, const auto& is_done) {
  while (!is_done(status) && !has_ended(status.state)) {
    std::this_thread::sleep_for(kPollInterval);
    status = job.call();
  }
  return status;
}

void throw_if_failed(const JobStatus& status) {
  if (status.state != protocol::JobState::kFailed) return;
  throw Error("{}", status.faults.empty() ? "the job failed" : describe(status.faults.back()));
}

/// Unset if the output is a pipe, a file, or a terminal that cannot move its cursor.
std::optional<Screen> terminal() {
  if (!can_redraw()) return std::nullopt;
  Screen screen;
  // The last row and column stay empty, so that nothing wraps or scrolls.
  if (winsize size{}; ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 1 && size.ws_row > 1)
    screen = {.columns = size.ws_col, .rows = size.ws_row};
  --screen.columns;
  --screen.rows;
  for (const char* name : {"LANG", "LC_CTYPE", "LC_ALL"}) {
    const std::string locale = lower_case(own_variable(name));
    if (!locale.empty()) screen.unicode = locale.find("utf") != std::string::npos;
  }
  return screen;
}

/// On a terminal, keeps one frame up to date below what was there before. Elsewhere, prints a line whenever
/// the job has moved, and one for each fault.
void watch(Target& job, bool json) {
  job.follow(json ? Follower::Replay::kNothing : Follower::Replay::kAll);
  std::size_t frame_height = 0;
  std::string last_line;
  // A generation's fault may give way to a deeper cause, which is of another kind.
  std::set<std::pair<int, protocol::FaultKind>> faults_shown;
  while (true) {
    const JobStatus status = job.call();
    if (json) {
      print(to_json(status) + '\n');
    } else if (const std::optional<Screen> screen = terminal()) {
      // The new frame is written over the last, since clearing that first would flicker.
      const std::vector<std::string> lines = status_screen(status, job.steps(), *screen);
      const std::string back = frame_height > 0 ? fmt::format("\r\033[{}A", frame_height) : "";
      print(fmt::format("{}{}\033[K\n\033[J", back, fmt::join(lines, "\033[K\n")));
      frame_height = lines.size();
    } else {
      for (const protocol::Fault& fault : status.faults) {
        if (faults_shown.emplace(fault.generation, fault.kind).second)
          print(fmt::format("fault: {}\n", describe(fault)));
      }
      const std::string line = status_line(status, job.steps());
      if (std::exchange(last_line, line) != line) print(line + '\n');
    }
    if (has_ended(status.state)) return;
    std::this_thread::sleep_for(kWatchInterval);
  }
}

/// Puts the rank before each line. `open_line` is the rank whose line has not ended yet.
std::string with_rank(int rank, std::string_view text, std::optional<int>& open_line) {
  std::string out = open_line && open_line != rank ? "\n" : "";
  while (!text.empty()) {
    if (std::exchange(open_line, rank) != rank) out += fmt::format("[rank {}] ", rank);
    const std::string_view line = text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
    out += line;
    text.remove_prefix(line.size());
    if (line.ends_with('\n')) open_line.reset();
  }
  return out;
}

std::string checkpoint_of(const JobStatus& status) {
  if (!status.checkpoint_path.empty()) return status.checkpoint_path;
  return fmt::format("checkpoint-{}, which the job began from", *status.checkpoint_step);
}

}  // namespace

void show_status(const std::string& target, const StatusOptions& options) {
  Target job(target);
  if (options.watch) {
    watch(job, options.json);
    return;
  }
  const JobStatus status = job.call();
  print(options.json ? to_json(status) + '\n' : status_report(status));
}

void save_job(const std::string& target, bool wait) {
  Target job(target);
  if (wait) job.follow(Follower::Replay::kNothing);
  const JobStatus asked = job.call(Target::Call::kSave);
  if (has_ended(asked.state)) {
    throw Error("the job at {} is not running (it {}), so it cannot save", target,
                protocol::name(asked.state));
  }
  if (!wait && asked.cannot_save.empty()) return;
  // After a restart the job may be back before the step at which it was asked.
  const auto is_saved = [&](const JobStatus& status) {
    return status.checkpoint_step >= asked.step ||
           (status.restarts > asked.restarts && status.checkpoint_step > asked.checkpoint_step);
  };
  const JobStatus status =
      await(job, asked, [&](const JobStatus& now) { return is_saved(now) || !now.cannot_save.empty(); });
  if (is_saved(status)) {
    print(fmt::format("saved {}\n", checkpoint_of(status)));
    return;
  }
  if (!status.cannot_save.empty())
    throw Error("the job at {} cannot save, since {}", target, status.cannot_save);
  throw_if_failed(status);
  throw Error("the job {} before it could save", protocol::name(status.state));
}

void stop_job(const std::string& target, bool wait) {
  Target job(target);
  if (wait) job.follow(Follower::Replay::kNothing);
  const JobStatus asked = job.call(Target::Call::kStop);
  JobStatus status = asked;
  if (!has_ended(status.state)) {
    if (!asked.cannot_save.empty())
      print(fmt::format("stopping without a save, since {}\n", asked.cannot_save));
    if (!wait) return;
    status = await(job, status, [](const JobStatus&) { return false; });
    throw_if_failed(status);
  }
  // So that the next command in a script can have the folder.
  for (int tries = 0; tries < 50 && is_claimed(status.output_dir); ++tries)
    std::this_thread::sleep_for(kPollInterval);
  status.workers.clear();
  print(status_report(status));
  const std::int64_t saved = status.checkpoint_step.value_or(0);
  if (asked.state == protocol::JobState::kRunning && status.state == protocol::JobState::kStopped &&
      saved < std::min(asked.step, status.step)) {
    throw Error("the job has stopped, but its steps after step {} were not saved{}", saved,
                status.cannot_save.empty() ? "" : ", since " + status.cannot_save);
  }
  if (!status.checkpoint_path.empty())
    print(fmt::format("the last checkpoint is {}\n", status.checkpoint_path));
}

void show_logs(const std::string& target, const LogsOptions& options) {
  std::optional<int> open_line;
  Target(target).read_logs(options, [&](int rank, std::string_view text) {
    print(options.rank ? std::string(text) : with_rank(rank, text, open_line));
  });
}

}  // namespace shardrun::launcher
