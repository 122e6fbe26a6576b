#include "launcher/commands/remote.h"

#include <chrono>
#include <cstdio>
#include <deque>
#include <fstream>
#include <map>
#include <thread>

#include <unistd.h>

#include "launcher/commands/target.h"
#include "launcher/core/faults.h"
#include "launcher/output/folder_claim.h"
#include "launcher/output/log_files.h"
#include "launcher/output/records.h"
#include "launcher/output/reports.h"
#include "proto/names.h"
#include "runtime/base/error.h"

namespace shardrun::launcher {
namespace {

using namespace std::chrono_literals;
using protocol::has_ended;
using protocol::JobStatus;

constexpr auto kWatchInterval = 1s;
constexpr auto kPollInterval = 100ms;

void print(std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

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

/// Prints a log from where the last call left off.
class LogReader {
 public:
  LogReader(std::filesystem::path file, std::string prefix)
      : file_(std::move(file)), prefix_(std::move(prefix)) {}

  /// A line that is still being written waits, unless this is the `last` call.
  void print_new_lines(std::optional<std::size_t> tail, bool last) {
    std::ifstream in(file_, std::ios::binary);
    in.seekg(offset_);
    std::deque<std::string> kept;
    for (std::string line; std::getline(in, line) && (last || !in.eof());) {
      offset_ += std::ssize(line) + 1;
      kept.push_back(fmt::format("{}{}\n", prefix_, line));
      if (!tail) print(kept.front());
      if (kept.size() > tail.value_or(0)) kept.pop_front();
    }
    for (const std::string& line : kept) print(line);
  }

 private:
  std::filesystem::path file_;
  std::string prefix_;
  std::int64_t offset_ = 0;
};

}  // namespace

void show_status(const std::string& target, const StatusOptions& options) {
  Target job(target);
  const bool redraw = options.watch && !options.json && ::isatty(STDOUT_FILENO) == 1;
  while (true) {
    const JobStatus status = job.call();
    if (redraw) print("\033[H\033[J");
    print(options.json ? to_json(status) + '\n' : status_report(status));
    if (!options.watch || has_ended(status.state)) return;
    std::this_thread::sleep_for(kWatchInterval);
  }
}

void save_job(const std::string& target, bool wait) {
  Target job(target);
  const JobStatus asked = job.call(Target::Call::kSave);
  if (has_ended(asked.state)) {
    throw Error("the job at {} is not running (it {}), so it cannot save", target,
                protocol::name(asked.state));
  }
  if (!wait) return;
  // After a restart the job may be back before the step at which it was asked.
  const auto is_saved = [&](const JobStatus& status) {
    return status.checkpoint_step >= asked.step ||
           (status.restarts > asked.restarts && status.checkpoint_step > asked.checkpoint_step);
  };
  const JobStatus status = await(job, asked, is_saved);
  if (is_saved(status)) {
    print(fmt::format("saved {}/checkpoint-{}\n", status.output_dir, *status.checkpoint_step));
    return;
  }
  throw_if_failed(status);
  throw Error("the job {} before it could save", protocol::name(status.state));
}

void stop_job(const std::string& target, bool wait) {
  Target job(target);
  JobStatus status = job.call(Target::Call::kStop);
  if (!has_ended(status.state)) {
    if (!wait) return;
    status = await(job, status, [](const JobStatus&) { return false; });
    throw_if_failed(status);
  }
  // So that the next command in a script can have the folder.
  for (int tries = 0; tries < 50 && is_claimed(status.output_dir); ++tries)
    std::this_thread::sleep_for(kPollInterval);
  status.workers.clear();
  print(status_report(status));
}

void show_logs(const std::string& target, const LogsOptions& options) {
  const std::filesystem::path output_dir = Target(target).output_dir();
  const std::filesystem::path folder = log_folder(output_dir);
  std::map<int, LogReader> readers;
  for (bool first = true, last = false; !last; first = false) {
    last = !options.follow || !is_claimed(output_dir);
    for (const int rank : ranks_with_logs(folder)) {
      if (options.rank && rank != options.rank) continue;
      const std::string prefix = options.rank ? "" : fmt::format("[rank {}] ", rank);
      LogReader& reader = readers.try_emplace(rank, log_file(folder, rank), prefix).first->second;
      reader.print_new_lines(first ? options.tail : std::nullopt, last);
    }
    if (!last) std::this_thread::sleep_for(kPollInterval);
  }
  if (!readers.empty()) return;
  const std::vector<int> ranks = ranks_with_logs(folder);
  if (ranks.empty()) throw InputError("{} has no logs; name a job's output_dir", output_dir.string());
  throw InputError("--rank is {}, but {} has the logs of {}", *options.rank, folder.string(),
                   describe_ranks(ranks));
}

}  // namespace shardrun::launcher
