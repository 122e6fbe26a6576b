#include <cmath>
#include <fstream>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "launcher/api/journal.h"
#include "launcher/api/logs.h"
#include "launcher/api/status_screen.h"
#include "launcher/output/own_files.h"
#include "tests/support/temp_folder.h"

namespace shardrun::launcher {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::Contains;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Le;
using ::testing::Not;
using ::testing::SizeIs;

TEST(Journal, AReaderThatFallsBehindLearnsWhatItMissed) {
  Journal journal(1000);
  v1::JobEvent note;
  note.set_note(std::string(100, 'x'));
  for (int count = 0; count < 500; ++count) journal.append(note);

  const v1::JobEvent oldest = journal.next_after(3, 0ms).value();
  EXPECT_GT(oldest.sequence(), 490);
  EXPECT_EQ(oldest.missed(), oldest.sequence() - 4);
  const v1::JobEvent next = journal.next_after(oldest.sequence(), 0ms).value();
  EXPECT_EQ(next.sequence(), oldest.sequence() + 1);
  EXPECT_EQ(next.missed(), 0);
  EXPECT_FALSE(journal.next_after(500, 0ms));
}

TEST(Journal, NothingFollowsTheEnd) {
  Journal journal(1);
  v1::JobEvent end;
  end.mutable_ended();
  journal.append(end);
  journal.append({});
  EXPECT_FALSE(journal.ends_with(0));
  EXPECT_TRUE(journal.ends_with(1));
  EXPECT_TRUE(journal.next_after(0, 0ms).value().has_ended());
}

class Logs : public ::testing::Test {
 protected:
  void append(const std::string& text) {
    std::filesystem::create_directories(log_folder(folder_.path()));
    std::ofstream(log_file(log_folder(folder_.path()), 0), std::ios::app) << text;
  }

  std::vector<std::string> read(const LogsOptions& options, const std::function<bool()>& may_grow = {}) {
    std::vector<std::string> chunks;
    read_logs(folder_.path(), options, may_grow,
              [&](int, std::string_view text) { chunks.emplace_back(text); });
    return chunks;
  }

 private:
  test::TempFolder folder_;
};

TEST_F(Logs, TheTailCountsAnUnfinishedLine) {
  append("a\n\nb\n");
  EXPECT_THAT(read({.tail = 0}), ElementsAre());
  EXPECT_THAT(read({.tail = 2}), ElementsAre("\nb\n"));
  EXPECT_THAT(read({.tail = 9}), ElementsAre("a\n\nb\n"));
  append("c");
  EXPECT_THAT(read({.tail = 2}), ElementsAre("b\n", "c\n"));
}

TEST_F(Logs, ALineOfAnyLengthComesInBoundedChunks) {
  const std::string line = std::string(3 * kLogChunkBytes + 5, 'x') + '\n';
  append("first\n" + line);
  const std::vector<std::string> chunks = read({.tail = 1});
  EXPECT_THAT(chunks, Each(SizeIs(Le(kLogChunkBytes))));
  std::string whole;
  for (const std::string& chunk : chunks) whole += chunk;
  EXPECT_TRUE(whole == line);
}

TEST_F(Logs, AFollowerWaitsForTheRestOfALine) {
  append("one\ntw");
  int looks = 0;
  const auto may_grow = [&] {
    if (++looks == 2) append("o\n");
    return looks < 2;
  };
  EXPECT_THAT(read({.follow = true}, may_grow), ElementsAre("one\n", "two\n"));
}

TEST(Sparkline, SpansTheValuesAndMarksGaps) {
  EXPECT_EQ(sparkline({7, 6, 5, 4, 3, 2, 1, 0}, 80, true), "█▇▆▅▄▃▂▁");
  EXPECT_EQ(sparkline({9, 7, NAN, INFINITY, 0, NAN}, 3, false), "#!_");
  EXPECT_EQ(sparkline({2, 2}, 2, false), "==");
  EXPECT_EQ(sparkline({1}, 0, true), "");
}

protocol::JobStatus job_of(int ranks) {
  protocol::JobStatus status{.state = protocol::JobState::kRunning, .step = 40, .total_steps = 100};
  for (int rank = 0; rank < ranks; ++rank) {
    status.workers.push_back({.rank = rank,
                              .host = fmt::format("node{}", rank / 8),
                              .position = {protocol::Phase::kBackward, 41},
                              .alive = true});
  }
  return status;
}

TEST(StatusScreen, AThousandRanksFitAndTheLaggardShows) {
  protocol::JobStatus status = job_of(1024);
  status.workers[1001].position = {protocol::Phase::kData, 40};
  status.waiting_for = {1001};
  const std::vector<std::string> lines = status_screen(status, {}, {.columns = 100, .rows = 24});
  EXPECT_THAT(lines, SizeIs(24));
  EXPECT_THAT(lines, Contains("1024 ranks: 1023 backward, 1 data"));
  EXPECT_THAT(lines, Contains(AllOf(HasSubstr("1001  node125"), HasSubstr("holds the job up"))));
  EXPECT_THAT(lines, Contains(HasSubstr("8-15  node1")));
  EXPECT_THAT(lines.back(), HasSubstr("more hosts"));
}

TEST(StatusScreen, FitsAnyTerminalAndPassesOnNoEscapes) {
  protocol::JobStatus status = job_of(20);
  status.faults.push_back({.cause = "\033[2Jtwo\nlines"});
  const RecentSteps steps(50, {.step = 1, .loss = 2, .tokens = 8, .step_seconds = 1});
  for (const std::size_t size : {1, 2, 5, 7, 8, 9, 30, 200}) {
    const std::vector<std::string> lines = status_screen(status, steps, {size, size, false});
    EXPECT_THAT(lines, SizeIs(Le(size)));
    EXPECT_THAT(lines, Each(AllOf(SizeIs(Le(size)), Not(Contains('\033')), Not(Contains('\n')))));
  }
}

}  // namespace
}  // namespace shardrun::launcher
