#include "launcher/output/output_folder.h"

#include <utility>

#include <fmt/format.h>

#include "launcher/output/log_files.h"
#include "launcher/output/records.h"
#include "proto/names.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMetrics = "metrics.jsonl";
constexpr const char* kEvaluations = "evaluations.jsonl";
constexpr const char* kResults = "all_results.json";
constexpr const char* kFailure = "failure.json";

std::string content_or_nothing(const fs::path& file) {
  return fs::is_regular_file(file) ? read_file(file) : "";
}

void take_steps_from_metrics(const fs::path& output_dir, protocol::JobStatus& status) {
  const StepLog::Extent extent = StepLog::measure(output_dir / kMetrics);
  status.step = extent.last_step;
  status.skipped_steps = extent.skipped_steps;
}

}  // namespace

OutputFolder::OutputFolder(const fs::path& path)
    : path_(path), claim_(path), metrics_(path / kMetrics), evaluations_(path / kEvaluations) {}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  for (const fs::path& file : temporary_files_) fs::remove(file, ignored);
}

void OutputFolder::publish(const Contact& contact, const fs::path& meeting_file) {
  contact_.emplace(ControlFiles(path_).contact, contact);
  if (meeting_file.empty() || meeting_file == ControlFiles(path_).contact) return;
  fs::create_directories(meeting_file.parent_path());
  write_file_atomically(temporary_files_.emplace_back(meeting_file),
                        fmt::format("{}\n{}\n", contact.address, contact.token), 0600);
}

void OutputFolder::mark(const std::string& mark, protocol::Sights& sights) {
  sights.output_dir = path_;
  sights.marker = temporary_files_.emplace_back(ControlFiles(path_).marker);
  sights.mark = mark;
  write_file_atomically(sights.marker, mark);
}

void OutputFolder::begin(const protocol::JobStatus& status) {
  claim_.keep();
  if (std::exchange(training_began_, true)) return;
  fs::remove(path_ / kFailure);
  write_file_atomically(ControlFiles(path_).status, to_json(status));
}

void OutputFolder::append_to_log(int rank, const std::string& text) {
  std::ofstream& log =
      logs_.try_emplace(rank, log_file(log_folder(path_), rank), std::ios::app).first->second;
  log.clear();
  log << text << std::flush;
}

void OutputFolder::begin_training(const protocol::TrainingBegan& began, const protocol::JobStatus& status) {
  claim_.keep();
  metrics_.rewind(began.finished_steps);
  evaluations_.rewind(began.finished_steps);
  if (began.finished_steps < began.total_steps) fs::remove(path_ / kResults);
  begin(status);
}

void OutputFolder::record(const protocol::StepMetrics& metrics) {
  metrics_.append(metrics.step, to_json(metrics));
}

void OutputFolder::record(const protocol::Evaluation& evaluation) {
  claim_.keep();
  // A job that only evaluates has no place among the steps of the run that the folder may hold.
  if (training_began_) evaluations_.append(evaluation.step, to_json(evaluation));
}

void OutputFolder::end(const EndJob& end, protocol::JobStatus status) {
  if (end.code == ExitCode::kBadInput && !training_began_) return;
  claim_.keep();
  if (!training_began_) take_steps_from_metrics(path_, status);
  if (status.state == protocol::JobState::kFailed) {
    write_file_atomically(path_ / kFailure, failure_json(status));
  } else {
    fs::remove(path_ / kFailure);
  }
  if (end.code == ExitCode::kSucceeded && !end.results.empty()) {
    write_file_atomically(path_ / kResults, results_json(end.results, content_or_nothing(path_ / kResults)));
  }
  write_file_atomically(ControlFiles(path_).status, to_json(status));
  metrics_.sync();
}

std::optional<protocol::JobStatus> read_last_status(const fs::path& output_dir) {
  const ControlFiles files(output_dir);
  std::optional<protocol::JobStatus> saved = parse_status(content_or_nothing(files.status));
  // A coordinator removes its lock file last of all.
  const bool left_in_order = !fs::exists(files.lock);
  if (left_in_order && (!saved || protocol::has_ended(saved->state))) return saved;

  protocol::JobStatus status = saved && !protocol::has_ended(saved->state) ? *saved : protocol::JobStatus();
  status.state = protocol::JobState::kFailed;
  status.output_dir = fs::absolute(output_dir);
  status.workers.clear();
  take_steps_from_metrics(output_dir, status);
  status.faults.push_back(
      {.kind = protocol::FaultKind::kCoordinator,
       .position = {.step = status.step},
       .cause = "its coordinator was killed, or its host went down; run the same command again to continue"});
  return status;
}

}  // namespace shardrun::launcher
