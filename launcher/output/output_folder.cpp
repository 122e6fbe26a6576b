#include "launcher/output/output_folder.h"

#include <utility>

#include <fmt/ranges.h>

#include "launcher/output/own_files.h"
#include "launcher/output/records.h"
#include "proto/names.h"
#include "runtime/base/error.h"
#include "runtime/base/seeds.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;

void take_steps_from_metrics(const fs::path& output_dir, protocol::JobStatus& status) {
  const StepLog::Extent extent = StepLog::measure(output_dir / kMetricsFile);
  status.step = extent.last_step;
  status.skipped_steps = extent.skipped_steps;
}

/// The command is kept as a hash, since its arguments may hold secrets.
std::string resume_heading(const std::vector<std::string>& command) {
  return fmt::format("{:016x} ", derive_seed(0, fmt::to_string(fmt::join(command, "\n"))));
}

}  // namespace

OutputFolder::OutputFolder(const fs::path& path)
    : path_(path), claim_(path), metrics_(path / kMetricsFile), evaluations_(path / kEvaluationsFile) {
  remove_partial_files(path_);
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  if (is_held()) {
    fs::remove(files_.marker, ignored);
    remove_partial_files(path_);
  } else if (contact_) {
    contact_->abandon();
  }
}

void OutputFolder::publish(const Contact& contact) { contact_.emplace(files_.contact, contact); }

void OutputFolder::mark(const std::string& mark, protocol::Sights& sights) {
  sights.output_dir = path_;
  sights.marker = files_.marker;
  sights.mark = mark;
  write_file_atomically(sights.marker, mark);
}

void OutputFolder::begin(const protocol::JobStatus& status) {
  claim_.keep();
  if (!is_held() || std::exchange(training_began_, true)) return;
  record_failure(status);
  write_file_atomically(files_.status, to_json(status));
}

void OutputFolder::prepare_logs() const {
  std::error_code ignored;
  if (is_held()) fs::create_directory(log_folder(path_), ignored);
}

void OutputFolder::append_to_log(int rank, const std::string& text) {
  if (!is_held()) return;
  std::ofstream& log =
      logs_.try_emplace(rank, log_file(log_folder(path_), rank), std::ios::app).first->second;
  log.clear();
  log << text << std::flush;
}

void OutputFolder::begin_training(const protocol::TrainingBegan& began, const protocol::JobStatus& status) {
  if (!is_held()) return;
  claim_.keep();
  // A run from the start keeps no earlier line, not even an evaluation at step 0.
  const bool afresh = began.finished_steps == 0;
  for (StepLog* log : {&metrics_, &evaluations_}) log->rewind(afresh ? -1 : began.finished_steps);
  if (afresh) remove_worker_results(path_);
  if (afresh || began.finished_steps < began.total_steps) fs::remove(path_ / kResultsFile);
  begin(status);
}

void OutputFolder::record(const protocol::StepMetrics& metrics) {
  if (is_held()) metrics_.append(metrics.step, to_json(metrics));
}

std::optional<std::string> OutputFolder::record_if_possible(const protocol::StepMetrics& metrics) {
  if (gave_up_metrics_ || !is_held()) return std::nullopt;
  try {
    if (metrics_.has_another_writer(kMetricsSignature)) throw Error("{}", kNotOurs);
    record(metrics);
    return std::nullopt;
  } catch (const std::exception& error) {
    gave_up_metrics_ = true;
    return fmt::format("{} will be incomplete: {}", (path_ / kMetricsFile).string(), error.what());
  }
}

void OutputFolder::record(const protocol::Evaluation& evaluation) {
  claim_.keep();
  // A job that only evaluates has no place among the steps of the run that the folder may hold.
  if (training_began_ && is_held()) evaluations_.append(evaluation.step, to_json(evaluation));
}

void OutputFolder::set_resume_point(const std::vector<std::string>& command,
                                    const std::string& checkpoint) const {
  if (is_held()) write_file_atomically(files_.resume, resume_heading(command) + checkpoint);
}

void OutputFolder::clear_resume_point() const {
  std::error_code ignored;
  if (is_held()) fs::remove(files_.resume, ignored);
}

void OutputFolder::end(const EndJob& end, protocol::JobStatus status) {
  if (!is_held()) {
    claim_.leave_word(to_json(status));
    return;
  }
  if (end.code == ExitCode::kBadInput && !training_began_) return;
  claim_.keep();
  claim_.free_room();
  if (!training_began_) take_steps_from_metrics(path_, status);
  if (end.code == ExitCode::kSucceeded && !end.results.empty())
    publish_file(path_, kResultsFile, results_json(end.results, content_or_nothing(path_ / kResultsFile)));
  write_file_atomically(files_.status, to_json(status));
  record_failure(status);
  metrics_.sync();
}

void OutputFolder::record_failure(const protocol::JobStatus& status) const {
  if (!is_ours_to_replace(path_ / kFailureFile, kFailureBeginning)) return;
  if (status.state == protocol::JobState::kFailed) {
    publish_file(path_, kFailureFile, failure_json(status));
  } else {
    fs::remove(path_ / kFailureFile);
  }
}

std::string checkpoint_to_resume(const fs::path& log_dir, const std::vector<std::string>& command) {
  const fs::path file = ControlFiles(log_dir).resume;
  const std::string heading = resume_heading(command);
  std::error_code ignored;
  const std::string text = fs::is_regular_file(file, ignored) ? read_file(file) : "";
  return text.starts_with(heading) ? text.substr(heading.size()) : "";
}

std::optional<protocol::JobStatus> read_last_status(const fs::path& output_dir) {
  const ControlFiles files(output_dir);
  // A job whose folder was moved while it ran leaves its last status in the lock file.
  if (auto word = parse_status(content_or_nothing(files.lock))) return word;
  std::optional<protocol::JobStatus> saved = parse_status(content_or_nothing(files.status));
  // A coordinator removes its lock file last of all.
  const bool left_in_order = !fs::exists(files.lock);
  if (left_in_order && (!saved || protocol::has_ended(saved->state))) return saved;

  protocol::JobStatus status = saved && !protocol::has_ended(saved->state) ? *saved : protocol::JobStatus();
  status.state = protocol::JobState::kFailed;
  status.output_dir = fs::absolute(output_dir);
  status.workers.clear();
  take_steps_from_metrics(output_dir, status);
  const char* how = left_in_order
                        ? "it could not record its end, as its disk was full or its lock was deleted"
                        : "its coordinator was killed, or its host went down";
  status.faults.push_back({.kind = protocol::FaultKind::kCoordinator,
                           .position = {.step = status.step},
                           .cause = fmt::format("{}; run the same command again to continue", how)});
  return status;
}

}  // namespace shardrun::launcher
