#include <cmath>

#include <gmock/gmock.h>

#include "launcher/report/report_html.h"
#include "launcher/report/run_reports.h"
#include "tests/support/temp_folder.h"

namespace shardrun::launcher {
namespace {

using protocol::FaultKind;
using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::Not;

const Frame kFrame{.width = 500, .height = 200, .last_step = 3};

TEST(Chart, DrawsAnyNumbersAtFinitePlaces) {
  const std::vector<double> awkward = {0, -0.0, 1, -1, 5e-324, 1e-200, 1e149, -1e149, 1e308, NAN, INFINITY};
  for (const double first : awkward) {
    for (const double second : awkward) {
      const std::string svg = line_chart(kFrame, {{1, first}, {2, second}}, {{3, second}}, true);
      EXPECT_THAT(svg, Not(ContainsRegex("nan|inf"))) << first << ", " << second;
      EXPECT_LT(svg.size(), 5000) << first << ", " << second;
    }
  }
}

TEST(Chart, ASpikeAndAGapShowAmongAMillionSteps) {
  Series series;
  for (int step = 1; step <= 1'000'000; ++step) series.push_back({static_cast<double>(step), 1});
  series[123'456].value = 80;
  series[900'000].value = NAN;
  const std::string svg = line_chart({.width = 1000, .height = 200, .last_step = 1e6}, series);
  EXPECT_LT(svg.size(), 40'000);
  EXPECT_THAT(svg, AllOf(HasSubstr(">80</text>"), ContainsRegex("not finite near step (89|90)")));
}

TEST(Page, UsersTextStaysText) {
  const std::string text = "<i>\"&'\xff";
  const History history{.evaluations = {{text, {{1, 1}, {2, 2}}}},
                        .timeline = {{.kind = Milestone::Kind::kFault, .text = text}},
                        .results = {{text, 1}},
                        .memory_plan = text};
  EXPECT_THAT(report_html({.output_dir = text}, history),
              AllOf(HasSubstr("&#60;i&#62;&#34;&#38;&#39;?"), Not(HasSubstr("<i>")), Not(HasSubstr("\xff"))));
}

/// The report's first section.
std::string opening(const History& history, const protocol::RunSummary& summary = {}) {
  const std::string html = report_html({.state = protocol::JobState::kSucceeded}, history, summary);
  const std::size_t start = html.find("<main>");
  return html.substr(start, html.find("</section>") - start);
}

TEST(Page, OpensWithTheModelAndTheData) {
  EXPECT_THAT(opening({}, {.model = "<bert>",
                           .parameters = 66'900'000,
                           .task = "regression",
                           .data = "<a.csv>",
                           .samples = 300}),
              AllOf(HasSubstr("&#60;bert&#62;, with 66.9M parameters"),
                    HasSubstr("&#60;a.csv&#62;, with 300 samples, for regression")));
}

TEST(Page, TheMainResultIsTheFinalEvaluationsOrElseTheLoss) {
  History history{.loss = {{1, 2.5}, {9, 0.25}}};
  EXPECT_THAT(opening(history), HasSubstr("<strong>Training loss 0.25</strong> at step 9, from 2.5"));
  history.evaluations = {{"eval_accuracy", {{4, 0.5}, {8, 0.75}}}, {"eval_f1", {{8, 0.7}}}};
  EXPECT_THAT(opening(history), HasSubstr("<strong>Accuracy 75.0%</strong>"));
  EXPECT_THAT(opening(history, {.main_metric = "eval_f1"}), HasSubstr("<strong>F1 score 0.7</strong>"));
  history.results = {{"eval_accuracy", 0.8}, {"eval_samples", 40}};
  EXPECT_THAT(opening(history), HasSubstr("<strong>Accuracy 80.0%</strong> on 40 validation samples"));
  history.results["perplexity"] = 12.5;
  EXPECT_THAT(opening(history), HasSubstr("<strong>Perplexity 12.5</strong>"));
}

TEST(History, DamagedLinesLeaveGaps) {
  const test::TempFolder folder;
  folder.write("metrics.jsonl", R"({"step":1,"loss":2.5}
not a record
{"step": 2, "loss": null}
{"step":3,"lo)");
  folder.write("evaluations.jsonl", "[1]\n{\"step\":\"x\"}\n{\"step\":2,\"eval_loss\":3}\n");
  folder.write("all_results.json", "{");
  folder.write(ControlFiles("").timeline, "7\n{\"kind\":1}\n" + timeline_line({.text = "whole"}) + '\n');
  const History history = read_history(folder.path());
  EXPECT_THAT(history.loss, ElementsAre(Field(&Point::value, 2.5), Field(&Point::value, ::testing::IsNan())));
  EXPECT_THAT(history.evaluations.at("eval_loss"), ElementsAre(Field(&Point::step, 2)));
  EXPECT_THAT(history.timeline, ElementsAre(Field(&Milestone::text, "whole")));
}

TEST(RunReports, TheTimelineHasAFaultsLastCause) {
  const test::TempFolder folder;
  folder.write(ControlFiles("").timeline, "");
  protocol::JobStatus status;
  const auto reports = RunReports::create({.output_dir = folder.path(),
                                           .status = [&] { return status; },
                                           .warn = [](const std::string& line) { FAIL() << line; }});
  reports->observe(protocol::TrainingBegan{});
  status.faults = {{.kind = FaultKind::kFrozen, .cause = "silence"}};
  reports->observe(KillWorkers{});
  status.faults = {{.kind = FaultKind::kLostNode, .cause = "its agent is gone"}};
  reports->observe(StartGeneration{.generation = 1});
  reports->observe(EndJob{});
  EXPECT_THAT(read_file(folder.path() / "report.html"),
              AllOf(HasSubstr("its agent is gone"), Not(HasSubstr("silence"))));
}

}  // namespace
}  // namespace shardrun::launcher
