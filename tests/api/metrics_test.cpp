// A new metric takes the line that computes it, and at most one entry in a table.

#include "launcher/output/metrics.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <shardrun/v1/control.pb.h>

#include "launcher/api/narrator.h"
#include "launcher/output/records.h"
#include "launcher/report/report_html.h"
#include "launcher/report/run_reports.h"
#include "proto/convert.h"
#include "tests/support/temp_folder.h"

namespace shardrun::launcher {
namespace {

/// A step with two metrics that no source file knows, as the launcher receives it from a worker.
protocol::StepMetrics step_with_new_metrics() {
  const protocol::StepMetrics step{.step = 1, .step_seconds = 2, .extra = {{"toy", 0.5}, {"toy_bytes", 64}}};
  v1::Report message;
  protocol::encode(protocol::Report(step), message);
  return std::get<protocol::StepMetrics>(protocol::decode<protocol::Report>(message));
}

TEST(NewMetric, FollowsTheReleasedKeysInMetricsJsonl) {
  EXPECT_EQ(
      to_json(step_with_new_metrics()),
      R"({"step":1,"epoch":0.0,"loss":0.0,"grad_norm":0.0,"learning_rate":0.0,"loss_scale":1.0,)"
      R"("skipped":false,"tokens":0,"step_seconds":2.0,"tokens_per_second":0.0,"toy":0.5,"toy_bytes":64})");
}

TEST(NewMetric, ReachesTensorBoard) {
  const test::TempFolder folder;
  folder.write(ControlFiles("").timeline, "");
  const auto reports = RunReports::create({.output_dir = folder.path(),
                                           .status = [] { return protocol::JobStatus(); },
                                           .warn = [](const std::string& line) { FAIL() << line; }});
  reports->observe(protocol::TrainingBegan{});
  reports->observe(step_with_new_metrics());
  EXPECT_THAT(read_file(*std::filesystem::directory_iterator(folder.path() / "runs")),
              testing::HasSubstr("train/toy_bytes"));
}

TEST(NewMetric, ReachesWhoeverWatchesTheJob) {
  Journal journal;
  Narrator(journal, [] { return protocol::JobStatus(); }).observe(step_with_new_metrics());
  EXPECT_EQ(journal.next_after(0, {}).value().step().extra().at("toy"), 0.5);
}

TEST(NewMetric, IsOnTheConsoleAndInStatusOnlyWithAnEntry) {
  const RecentSteps steps = {step_with_new_metrics(),
                             {.step = 2, .step_seconds = 6, .extra = {{"toy", 4.5}}}};
  const MetricStyle entry{.name = "toy", .text = [](double mean) { return fmt::format("toy {}", mean); }};
  EXPECT_THAT(recent_figures(steps, 3), testing::ElementsAre("0:04 left"));
  EXPECT_THAT(recent_figures(steps, 0, {&entry, 1}), testing::ElementsAre("toy 3.5", "4 s a step"));
}

TEST(NewMetric, HasAChartIfItsEntryHasATitle) {
  for (const MetricStyle& entry : metric_styles()) {
    const test::TempFolder folder;
    protocol::StepMetrics step{.step = 1, .tokens = 8, .step_seconds = 2};
    step.extra[std::string(entry.name)] = 1;
    folder.write("metrics.jsonl", to_json(step) + '\n');
    const History history = read_history(folder.path());
    ASSERT_EQ(history.metrics.contains(entry.name), !entry.title.empty()) << entry.name;
    if (entry.title.empty()) continue;
    EXPECT_THAT(report_html({}, history), testing::HasSubstr(fmt::format("<h2>{} ", entry.title)));
  }
}

}  // namespace
}  // namespace shardrun::launcher
