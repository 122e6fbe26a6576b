#include "launcher/report/run_reports.h"

#include <algorithm>
#include <chrono>
#include <ctime>
#include <future>
#include <optional>
#include <set>
#include <utility>

#include <fcntl.h>
#include <fmt/format.h>

#include "launcher/core/faults.h"
#include "launcher/output/metrics.h"
#include "launcher/output/own_files.h"
#include "launcher/output/step_log.h"
#include "launcher/report/event_files.h"
#include "launcher/report/report_html.h"
#include "proto/names.h"
#include "runtime/base/error.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Kind = Milestone::Kind;
using protocol::JobStatus;

constexpr Clock::duration kReportInterval = 60s;
constexpr Clock::duration kLeastMemoryInterval = 250ms;
/// Samples of memory are at least the job's age divided by this apart, so their file stays small.
constexpr int kMemorySamples = 500;

/// TensorBoard's tags are those of the Hugging Face Trainer, so that the two can share a chart.
protocol::Results scalars_of(const protocol::StepMetrics& metrics) {
  protocol::Results scalars;
  for (const auto& [name, value] : measured_in(metrics)) scalars["train/" + name] = value;
  return scalars;
}

protocol::Results scalars_of(const protocol::Evaluation& evaluation) {
  constexpr std::string_view kPrefix = "eval_";
  protocol::Results scalars;
  for (const auto& [key, value] : evaluation.results)
    scalars["eval/" + key.substr(key.starts_with(kPrefix) ? kPrefix.size() : 0)] = value;
  return scalars;
}

class FolderReports final : public RunReports {
 public:
  explicit FolderReports(Options options) : options_(std::move(options)) {}

  void observe(const Action& action) override {
    std::visit([this](const auto& content) { on(content); }, action);
  }

 private:
  void on(const auto&) {}

  // A fault is noted when its generation is over, since until then a deeper cause may replace it. Its time is
  // that of the kill.
  void on(const KillWorkers&) { killed_at_ = std::time(nullptr); }
  void on(const StartGeneration&) { note_faults(options_.status()); }

  void on(const protocol::TrainingBegan& began) {
    if (options_.of_program) {
      announced_ = began;
    } else {
      begin(began);
    }
  }

  void begin(const protocol::TrainingBegan& began) {
    const JobStatus status = options_.status();
    const bool first = !std::exchange(training_began_, true);
    const std::int64_t step = began.finished_steps;
    summary_ = began.summary;
    events_.clear();
    events_.emplace_back(options_.output_dir / "runs");
    std::error_code ignored;
    const auto real = [&](const fs::path& folder) { return fs::weakly_canonical(folder / "", ignored); };
    if (!began.tensorboard_dir.empty() && real(began.tensorboard_dir) != real(events_.front().folder()))
      events_.emplace_back(began.tensorboard_dir);
    attempt_events([&](EventFiles& files) { files.begin(step); });
    attempt(report_file_, [&] {
      memory_.rewind(step);
      if (first && step == 0) fs::remove(files_.timeline);
      if (!first) return;
      // Until the first step replaces it, an earlier launch's report would pass for this one's.
      check_report_is_ours();
      fs::remove(report_file_);
    });
    note_faults(status);
    note(
        first ? Kind::kStart : Kind::kRestart, step,
        fmt::format("training from {} on {}", step > 0 ? fmt::format("checkpoint-{}", step) : "the beginning",
                    counted(status.workers.size(), "worker")));
  }

  void on(const protocol::StepMetrics& metrics) {
    if (announced_) begin(*std::exchange(announced_, std::nullopt));
    if (!training_began_) return;
    attempt_events([&](EventFiles& files) { files.write(metrics.step, scalars_of(metrics)); });
    if (Clock::now() >= memory_due_) note_memory(metrics.step, options_.status());
    if (Clock::now() >= report_due_) refresh_report();
  }

  void on(const protocol::Evaluation& evaluation) {
    attempt_events([&](EventFiles& files) { files.write(evaluation.step, scalars_of(evaluation)); });
  }

  void on(const protocol::CheckpointSaved& saved) {
    if (!training_began_) return;
    attempt_events(&EventFiles::sync);
    note(Kind::kSave, saved.step, fmt::format("checkpoint-{}", saved.step));
  }

  void on(const EndJob&) {
    if (!training_began_) return;
    const JobStatus status = options_.status();
    // The cause of a failure must stay the console's last line, so no warning follows it.
    if (status.state == protocol::JobState::kFailed) warned_of_.insert(report_file_);
    note_faults(status);
    note_memory(status.step, status);
    note(Kind::kEnd, status.step, std::string(protocol::name(status.state)));
    if (writing_.valid()) writing_.wait();
    attempt(report_file_, [&] { write_report(status, summary_); });
  }

  /// Throws Error if another tool's file has the name.
  void check_report_is_ours() const {
    if (!is_ours_to_replace(report_file_, kReportBeginning)) throw Error("{}", kNotOurs);
  }

  void write_report(const JobStatus& status, const protocol::RunSummary& summary) const {
    const std::string content = report_html(status, read_history(options_.output_dir), summary);
    if (!options_.may_write()) return;
    check_report_is_ours();
    publish_file(options_.output_dir, kReportFile, content);
  }

  void refresh_report() {
    if (writing_.valid() && writing_.wait_for(0s) != std::future_status::ready) return;
    report_due_ = Clock::now() + kReportInterval;
    attempt(report_file_, [&] {
      if (writing_.valid()) writing_.get();
      writing_ =
          std::async(std::launch::async, &FolderReports::write_report, this, options_.status(), summary_);
    });
  }

  void note_faults(const JobStatus& status) {
    for (; training_began_ && faults_noted_ < status.faults.size(); ++faults_noted_) {
      const protocol::Fault& fault = status.faults[faults_noted_];
      note(Kind::kFault, fault.position.step, describe(fault), killed_at_);
    }
    killed_at_.reset();
  }

  void note_memory(std::int64_t step, const JobStatus& status) {
    std::int64_t most = 0;
    for (const protocol::WorkerStatus& worker : status.workers) most = std::max(most, worker.memory_bytes);
    memory_due_ = Clock::now() + std::max(kLeastMemoryInterval, (Clock::now() - started_) / kMemorySamples);
    if (most > 0) attempt(report_file_, [&] { memory_.append(step, memory_line(step, most)); });
  }

  void note(Kind kind, std::int64_t step, const std::string& text, std::optional<std::time_t> time = {}) {
    attempt(report_file_, [&] {
      const std::string line = timeline_line({kind, step, text, time.value_or(std::time(nullptr))}) + '\n';
      const File file(files_.timeline, O_WRONLY | O_CREAT);
      file.write_at(file.size(), std::as_bytes(std::span(line)));
    });
  }

  void attempt_events(const std::function<void(EventFiles&)>& write) {
    for (EventFiles& files : events_) attempt(files.folder(), [&] { write(files); });
  }

  void attempt(const fs::path& path, const std::function<void()>& write) {
    try {
      if (options_.may_write()) write();
    } catch (const std::exception& error) {
      if (warned_of_.insert(path).second)
        options_.warn(fmt::format("{} will be incomplete: {}", path.string(), error.what()));
    }
  }

  const Options options_;
  const ControlFiles files_{options_.output_dir};
  const fs::path report_file_ = options_.output_dir / kReportFile;
  const Clock::time_point started_ = Clock::now();
  /// The start that a program reported last, until its first step from there.
  std::optional<protocol::TrainingBegan> announced_;
  protocol::RunSummary summary_;
  std::vector<EventFiles> events_;
  StepLog memory_{files_.memory};
  bool training_began_ = false;
  std::size_t faults_noted_ = 0;
  std::optional<std::time_t> killed_at_;
  Clock::time_point memory_due_ = started_;
  Clock::time_point report_due_ = started_;
  std::set<fs::path> warned_of_;
  /// The report.html that is being written while training goes on.
  std::future<void> writing_;
};

}  // namespace

std::unique_ptr<RunReports> RunReports::create(Options options) {
  return std::make_unique<FolderReports>(std::move(options));
}

}  // namespace shardrun::launcher
