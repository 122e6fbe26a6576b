#include <algorithm>
#include <cmath>
#include <fstream>

#include <gmock/gmock.h>

#include "launcher/core/faults.h"
#include "launcher/output/console.h"
#include "launcher/output/output_folder.h"
#include "launcher/output/own_files.h"
#include "launcher/output/records.h"
#include "launcher/output/status_text.h"
#include "proto/memory_table.h"
#include "proto/names.h"
#include "runtime/base/error.h"
#include "tests/support/temp_folder.h"

namespace shardrun::launcher {
namespace {

using namespace protocol;
using testing::EndsWith;
using testing::HasSubstr;

TEST(StepLog, KeepsEachStepOnceAndDropsATornLine) {
  const test::TempFolder folder;
  const std::string first = "{\"step\":1,\"skipped\":true}\n";
  const auto path = folder.write("log", first + "{\"step\":2,\"skipped\":true}\n{\"step\":3,\"sk");
  StepLog log(path);
  log.rewind(3);
  EXPECT_EQ(log.skipped_steps(), 2);
  EXPECT_THAT(read_file(path), EndsWith("true}\n"));
  log.append(3, R"({"step":3})");
  log.append(2, R"({"step":2})");
  EXPECT_EQ(read_file(path), first + "{\"step\":2}\n");
  EXPECT_EQ(log.skipped_steps(), 1);
}

TEST(StepLog, NoticesAnotherWriter) {
  const test::TempFolder folder;
  StepLog log(folder.path() / "log");
  EXPECT_FALSE(log.has_another_writer("ours"));
  log.append(1, R"({"step":1,"ours":0})");
  EXPECT_FALSE(log.has_another_writer("ours"));
  EXPECT_FALSE(StepLog(folder.path() / "log").has_another_writer("ours"));
  std::ofstream(folder.path() / "log", std::ios::app) << "{\"step\":1}\n";
  EXPECT_TRUE(log.has_another_writer("ours"));
  EXPECT_TRUE(StepLog(folder.path() / "log").has_another_writer("ours"));
  EXPECT_TRUE(StepLog(folder.write("unflushed", "")).has_another_writer("ours"));
}

TEST(Records, WriteNonFiniteNumbersAsNullAndCountsAsIntegers) {
  EXPECT_THAT(to_json(StepMetrics{.loss = NAN, .grad_norm = INFINITY}),
              HasSubstr(R"("loss":null,"grad_norm":null)"));
  EXPECT_EQ(results_json({{"eval_loss", 2}, {"eval_samples", 9}}, R"({"train_loss": 1.5, "eval_loss": 3})"),
            "{\n  \"train_loss\": 1.5,\n  \"eval_loss\": 2.0,\n  \"eval_samples\": 9\n}\n");
}

TEST(Records, AStepHasAGpusFiguresOnlyIfItRanOnOne) {
  StepMetrics metrics{.tokens = 1000, .step_seconds = 0.5};
  EXPECT_THAT(to_json(metrics), EndsWith(R"("tokens_per_second":2000.0})"));
  metrics.mfu = 0.25;
  metrics.peak_device_bytes = 5'000'000'000;
  EXPECT_THAT(to_json(metrics), EndsWith(R"(2000.0,"mfu":0.25,"peak_device_bytes":5000000000})"));
}

TEST(Records, AStatusSurvivesItsFile) {
  const JobStatus status{.state = JobState::kFailed,
                         .step = 7,
                         .loss = 0.25,
                         .checkpoint_step = 5,
                         .workers = {{.rank = 1, .host = "a", .pid = 9, .position = {Phase::kSaving, 7}}},
                         .straggler = Straggler{1, 2.5},
                         .faults = {{.kind = FaultKind::kHang, .cause = "stuck", .suspects = {0, 1}}}};
  EXPECT_EQ(to_json(parse_status(to_json(status)).value()), to_json(status));
  EXPECT_FALSE(parse_status(R"({"state": "dancing"})"));
}

TEST(Text, IsMadeFitToPrint) {
  EXPECT_EQ(printable("caf\xc3\xa9 \xff\x1b[2J\n"), "caf\xc3\xa9 ? [2J\n");
  EXPECT_EQ(printable("caf\xc3\xa9", 4), "caf?...");
  EXPECT_EQ(describe_ranks({3}), "rank 3");
  EXPECT_EQ(describe_ranks({0, 1, 2, 5, 7, 8}), "ranks 0-2, 5, 7-8");
}

TEST(LogFiles, TheTailBelongsToTheLastGeneration) {
  const test::TempFolder folder;
  const auto path = folder.write("log", "old\na\nb\nc\n");
  EXPECT_EQ(last_lines(path, 4, 2), "b\nc");
  EXPECT_EQ(last_lines(path, 4, 9), "a\nb\nc");
  EXPECT_EQ(last_lines(folder.path() / "missing", 0, 9), "");
}

TEST(OutputFolder, HasOneOwnerAtATime) {
  const test::TempFolder folder;
  {
    const OutputFolder first(folder.path());
    EXPECT_THROW(OutputFolder{folder.path() / "."}, InputError);
    EXPECT_TRUE(is_claimed(folder.path()));
  }
  EXPECT_FALSE(is_claimed(folder.path()));
  EXPECT_THROW(OutputFolder{folder.write("file", "") / "out"}, InputError);
}

TEST(OutputFolder, ARefusedJobLeavesNoTrace) {
  const test::TempFolder root;
  {
    OutputFolder folder(root.path() / "new/out/");
    root.write("new/out/logs/rank-0.log", "error");
    folder.end({ExitCode::kBadInput}, {.state = JobState::kFailed, .faults = {{}}});
  }
  EXPECT_TRUE(std::filesystem::is_empty(root.path()));
}

/// The console's text for a run whose steps each take `seconds`.
std::string console_of(std::int64_t steps, double seconds, double logging_steps, int columns = 0) {
  std::string text;
  Console::Options options{.write = [&](std::string_view more) { text += more; },
                           .logging_steps = logging_steps};
  if (columns > 0) options.columns = [=] { return columns; };
  Console console(options);
  console.show(TrainingBegan{0, steps}, Seconds(0));
  for (std::int64_t step = 1; step <= steps; ++step) {
    const StepMetrics metrics{.step = step, .loss = 1.0 * step, .tokens = 1000, .step_seconds = seconds};
    console.show(metrics, Seconds(step * seconds));
  }
  console.close();
  return text;
}

TEST(Console, WithoutATerminalShowsProgressByStepsShareAndTime) {
  EXPECT_EQ(std::ranges::count(console_of(100, 0.1, 500), '\n'), 11);
  EXPECT_EQ(std::ranges::count(console_of(100, 0.1, 2), '\n'), 51);
  EXPECT_EQ(std::ranges::count(console_of(100, 0.1, 0.05), '\n'), 21);
  EXPECT_EQ(std::ranges::count(console_of(100, 60, 500), '\n'), 100);
  EXPECT_THAT(console_of(100, 0.5, 500), HasSubstr("step 20/100  loss 15.5000  2k tokens/s  0:40 left\n"));
}

TEST(Console, WeighsUtilisationByTheStepsTime) {
  std::string text;
  Console console({.write = [&](std::string_view more) { text += more; }});
  console.show(TrainingBegan{0, 3}, Seconds(0));
  console.show(StepMetrics{.step = 1, .tokens = 1000, .step_seconds = 60, .mfu = 0.01}, Seconds(60));
  console.show(StepMetrics{.step = 2, .tokens = 1000, .step_seconds = 1, .mfu = 0.6}, Seconds(61));
  console.show(StepMetrics{.step = 3, .tokens = 1000, .step_seconds = 3, .mfu = 0.2}, Seconds(64));
  EXPECT_THAT(text, EndsWith("500 tokens/s  30% MFU  0:00 left\n"));
}

TEST(Console, OnATerminalDrawsOneBar) {
  const std::string text = console_of(100, 0.5, 1, 80);
  EXPECT_EQ(std::ranges::count(text, '\n'), 1);
  EXPECT_THAT(text, testing::ContainsRegex(R"(step 50/100 \[#+\.+\] loss 50.0000  2k tokens/s  0:25 left)"));
  EXPECT_THAT(console_of(1, 0.5, 1, 12), EndsWith("\033[Kstep 1/1 lo\n"));
}

TEST(Console, WithoutATerminalMentionsOnlySlowTasks) {
  std::string text;
  Console console({.write = [&](std::string_view more) { text += more; }});
  console.show(Task{"reading", 1, 2}, Seconds(0));
  for (int second = 1; second < 10; ++second) console.show(Task{"tokenising", second, 10}, Seconds(second));
  EXPECT_EQ(text, "tokenising: 40% (4/10)\n");
}

TEST(FailureReport, AnOutOfMemoryKillShowsThePredictionAndEndsWithTheCause) {
  const test::TempFolder folder;
  folder.write(protocol::memory_table_file(""), "stage  total\n    2  9 GB\n");
  protocol::Fault fault{.kind = protocol::FaultKind::kOutOfMemory, .rank = 1};
  fault.cause = "the cause";
  EXPECT_THAT(
      failure_report(fault, folder.path()),
      testing::AllOf(testing::StartsWith("stage  total\n    2  9 GB\n"), testing::EndsWith("the cause\n")));
}

}  // namespace
}  // namespace shardrun::launcher
