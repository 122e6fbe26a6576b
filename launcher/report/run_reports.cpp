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
#include "launcher/report/page.h"
#include "proto/names.h"
#include "runtime/base/error.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Kind = Milestone::Kind;
using protocol::JobStatus;

constexpr const char* kEvents = "runs";
constexpr const char* kPage = kReportFile;
constexpr Clock::duration kPageInterval = 60s;
constexpr Clock::duration kLeastMemoryInterval = 250ms;
/// The interval grows with the job's age, by this divisor, so the file hardly does.
constexpr int kMemorySamples = 500;

/// Under the Trainer's tags.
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

  // Until its generation is over, a fault may give way to a deeper cause.
  void on(const KillWorkers&) { killed_at_ = std::time(nullptr); }
  void on(const StartGeneration&) { note_faults(options_.status()); }

  void on(const protocol::TrainingBegan& began) {
    const JobStatus status = options_.status();
    const bool first = !std::exchange(training_began_, true);
    const std::int64_t step = began.finished_steps;
    attempt(kEvents, [&] { events_.begin(step); });
    attempt(kPage, [&] {
      memory_.rewind(step);
      if (first && step == 0) fs::remove(timeline_file(options_.output_dir));
      // An earlier launch's would pass for this one's.
      if (first) fs::remove(own_page());
    });
    note_faults(status);
    note(first ? Kind::kStart : Kind::kRestart, step,
         fmt::format("training from {} on {} worker{}",
                     step > 0 ? fmt::format("checkpoint-{}", step) : "the beginning", status.workers.size(),
                     status.workers.size() == 1 ? "" : "s"));
  }

  void on(const protocol::StepMetrics& metrics) {
    if (!training_began_) return;
    attempt(kEvents, [&] { events_.write(metrics.step, scalars_of(metrics)); });
    if (Clock::now() >= memory_due_) note_memory(metrics.step, options_.status());
    if (Clock::now() >= page_due_) refresh_page();
  }

  void on(const protocol::Evaluation& evaluation) {
    if (training_began_) attempt(kEvents, [&] { events_.write(evaluation.step, scalars_of(evaluation)); });
  }

  void on(const protocol::CheckpointSaved& saved) {
    if (!training_began_) return;
    attempt(kEvents, [&] { events_.sync(); });
    note(Kind::kSave, saved.step, fmt::format("checkpoint-{}", saved.step));
  }

  void on(const EndJob&) {
    if (!training_began_) return;
    const JobStatus status = options_.status();
    // The cause of a failure must stay the last line.
    if (status.state == protocol::JobState::kFailed) warned_of_ = {kEvents, kPage};
    note_faults(status);
    note_memory(status.step, status);
    note(Kind::kEnd, status.step, std::string(protocol::name(status.state)));
    if (page_.valid()) page_.wait();
    attempt(kPage, [&] { write_page(status); });
  }

  /// Throws Error if another tool's file has the name.
  fs::path own_page() const {
    fs::path page = options_.output_dir / kPage;
    if (is_ours_to_replace(page, kPageBeginning)) return page;
    throw Error("shardrun did not write what has that name now, and leaves it alone");
  }

  void write_page(const JobStatus& status) const {
    const std::string content = report_page(status, read_history(options_.output_dir));
    if (options_.may_write()) publish_file(options_.output_dir, own_page().filename().c_str(), content);
  }

  void refresh_page() {
    if (page_.valid() && page_.wait_for(0s) != std::future_status::ready) return;
    page_due_ = Clock::now() + kPageInterval;
    attempt(kPage, [&] {
      if (page_.valid()) page_.get();
      page_ = std::async(std::launch::async, &FolderReports::write_page, this, options_.status());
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
    if (most > 0) attempt(kPage, [&] { memory_.append(step, memory_line(step, most)); });
  }

  void note(Kind kind, std::int64_t step, const std::string& text, std::optional<std::time_t> time = {}) {
    attempt(kPage, [&] {
      const std::string line = timeline_line({kind, step, text, time.value_or(std::time(nullptr))}) + '\n';
      const File file(timeline_file(options_.output_dir), O_WRONLY | O_CREAT);
      file.write_at(file.size(), std::as_bytes(std::span(line)));
    });
  }

  void attempt(std::string_view report, const std::function<void()>& write) {
    try {
      if (options_.may_write()) write();
    } catch (const std::exception& error) {
      if (warned_of_.insert(report).second)
        options_.warn(
            fmt::format("{} will be incomplete: {}", (options_.output_dir / report).string(), error.what()));
    }
  }

  const Options options_;
  const Clock::time_point started_ = Clock::now();
  EventFiles events_{options_.output_dir / kEvents};
  StepLog memory_{memory_file(options_.output_dir)};
  bool training_began_ = false;
  std::size_t faults_noted_ = 0;
  std::optional<std::time_t> killed_at_;
  Clock::time_point memory_due_ = started_;
  Clock::time_point page_due_ = started_;
  std::set<std::string_view> warned_of_;
  /// The page that is being written while training goes on.
  std::future<void> page_;
};

}  // namespace

std::unique_ptr<RunReports> RunReports::create(Options options) {
  return std::make_unique<FolderReports>(std::move(options));
}

}  // namespace shardrun::launcher
