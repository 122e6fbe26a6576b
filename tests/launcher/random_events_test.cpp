// Whatever happens, in whatever order, the coordinator keeps its promises.

#include <map>
#include <random>
#include <set>

#include <gtest/gtest.h>

#include "proto/names.h"
#include "tests/launcher/simulated_job.h"

namespace shardrun::launcher {
namespace {

using namespace protocol;

/// Events from any rank and recent generation, sensible or not.
class EventSource {
 public:
  explicit EventSource(unsigned seed) : random_(seed), calm_(below(3) == 0) {}

  int below(int limit) { return static_cast<int>(random_() % limit); }

  Event next(int generation, int workers) {
    const int kind = below(calm_ ? 2000 : 200);
    if (kind == 0) return below(4) == 0 ? Event(AgentLost{0}) : Event(CoordinatorFailed{"disk full"});
    if (kind == 1) return below(2) == 0 ? Event(Interrupted{}) : Event(StopAsked{"SIGTERM"});
    if (kind == 2) return Interrupted{};
    if (kind < 6) return SaveAsked{};
    if (kind % 5 == 0) return Tick{};
    return WorkerEvent{generation - (below(10) == 0 ? 1 : 0), below(20) == 0 ? below(9) - 3 : below(workers),
                       what()};
  }

 private:
  decltype(WorkerEvent::what) what() {
    const int kind = below(100);
    if (kind < 5) return Spawned{1 + below(1000)};
    if (kind < 30) return Joined{};
    if (kind < 32) return Suspended{below(2) == 0};
    if (kind < (calm_ ? 33 : 40))
      return Exit{.code = below(2), .signal = below(12), .position = {.step = below(4)}};
    return report();
  }

  Report report() {
    const int kind = below(100);
    if (kind < 10) return TrainingBegan{below(4), 100};
    if (kind < 40) return StepMetrics{.step = below(12)};
    if (kind < 45) return CheckpointSaved{below(12)};
    if (kind < 55) return Finished{below(5) == 0 ? Outcome::kStopped : Outcome::kSucceeded};
    if (kind < 58 && !calm_) return Failed{static_cast<Failure>(below(3)), "broken"};
    if (kind < 59 && !calm_) return Signalled{SIGTERM};
    return Heartbeat{.position = {.step = below(4)}, .rounds = below(3)};
  }

  std::mt19937 random_;
  bool calm_;
};

/// Judges the actions from the events alone.
class Referee {
 public:
  Referee(int workers, int max_restarts) : workers_(workers), max_restarts_(max_restarts) {}

  int generation = -1;
  std::optional<ExitCode> code;

  void see(const Event& event, const Actions& actions, Seconds now) {
    now_ = now;
    const auto* worker = std::get_if<WorkerEvent>(&event);
    const bool refused = worker != nullptr &&
                         (worker->generation != generation || worker->rank < 0 || worker->rank >= workers_);
    if (worker != nullptr && !refused) see(*worker);
    stop_asked_ |= std::holds_alternative<StopAsked>(event) || std::holds_alternative<Interrupted>(event);
    interrupts_ += std::holds_alternative<Interrupted>(event) ? 1 : 0;
    agent_lost_ |= std::holds_alternative<AgentLost>(event);
    for (const Action& action : actions) {
      ASSERT_FALSE(code) << "an action after the end";
      std::visit([&](const auto& content) { check(content, refused); }, action);
    }
  }

 private:
  void see(const WorkerEvent& event) {
    if (std::holds_alternative<Exit>(event.what)) exited_.insert(event.rank);
    const auto* report = std::get_if<Report>(&event.what);
    if (report == nullptr || !assigned_.contains(event.rank)) return;
    if (const auto* finished = std::get_if<Finished>(report)) outcomes_[event.rank].insert(finished->outcome);
    stop_asked_ |= std::holds_alternative<Signalled>(*report);
    if (const auto* failed = std::get_if<Failed>(report)) bad_input_ |= failed->failure == Failure::kBadInput;
  }

  void expect_no_survivors() const {
    const bool given_up = killed_at_ && now_ - *killed_at_ >= Seconds(interrupts_ > 1 ? 0.49 : 29.9);
    EXPECT_TRUE(generation < 0 || std::ssize(exited_) == workers_ || given_up || agent_lost_);
  }

  void check(const StartGeneration& start, bool) {
    expect_no_survivors();
    EXPECT_EQ(start.generation, ++generation);
    EXPECT_LE(start.generation, max_restarts_);
    EXPECT_FALSE(stop_asked_ || agent_lost_);
    exited_.clear();
    assigned_.clear();
    outcomes_.clear();
    killed_at_.reset();
    last_step_.reset();
    bad_input_ = false;
  }

  void check(const KillWorkers&, bool) { killed_at_ = killed_at_.value_or(now_); }

  void check(const Assignment& assignment, bool refused) {
    EXPECT_FALSE(refused || killed_at_);
    EXPECT_TRUE(assigned_.insert(assignment.rank).second);
    EXPECT_EQ(assignment.generation, generation);
    EXPECT_EQ(assignment.training_began, began_);
  }

  void check(const TrainingBegan& began, bool refused) {
    EXPECT_FALSE(refused);
    began_ = true;
    last_step_ = began.finished_steps;
  }

  void check(const StepMetrics& metrics, bool refused) {
    EXPECT_FALSE(refused);
    ASSERT_TRUE(last_step_);
    EXPECT_GT(metrics.step, *last_step_) << "each step is recorded once";
    last_step_ = metrics.step;
  }

  void check(const Requests& requests, bool) { EXPECT_TRUE(!requests.stop || stop_asked_); }

  void check(const EndJob& end, bool) {
    expect_no_survivors();
    code = end.code;
    int succeeded = 0;
    bool one_stopped = false;
    for (const auto& [rank, outcomes] : outcomes_) {
      succeeded += outcomes.contains(Outcome::kSucceeded) ? 1 : 0;
      one_stopped |= outcomes.contains(Outcome::kStopped);
    }
    EXPECT_TRUE(code != ExitCode::kSucceeded || succeeded == workers_);
    EXPECT_TRUE(code != ExitCode::kStopped || stop_asked_ || one_stopped);
    EXPECT_TRUE(code != ExitCode::kBadInput || bad_input_);
    EXPECT_TRUE(code != ExitCode::kQuit || interrupts_ > 1);
  }

  void check(const auto&, bool) {}

  const int workers_;
  const int max_restarts_;
  Seconds now_{0};
  std::set<int> exited_;
  std::set<int> assigned_;
  std::map<int, std::set<Outcome>> outcomes_;
  std::optional<Seconds> killed_at_;
  std::optional<std::int64_t> last_step_;
  int interrupts_ = 0;
  bool began_ = false;
  bool stop_asked_ = false;
  bool agent_lost_ = false;
  bool bad_input_ = false;
};

std::optional<ExitCode> play(unsigned seed) {
  EventSource source(seed);
  const int workers = 1 + source.below(4);
  const int max_restarts = source.below(4);
  Coordinator core(plan_for(workers, max_restarts, {.heartbeat = Seconds(5), .step = Seconds(10)}));
  Referee referee(workers, max_restarts);
  Seconds now{0};
  const auto send = [&](const Event& event) { referee.see(event, core.handle(event, now), now); };

  send(AgentJoined{0});
  for (int count = 0; count < 300; ++count) {
    now += Seconds(source.below(100) == 0 ? 1000 : source.below(200) / 1000.0);
    send(source.next(referee.generation, workers));
    EXPECT_EQ(has_ended(core.status().state), referee.code.has_value());
  }
  // Even if nobody ever says another word, the job ends.
  for (int second = 0; second < 1000 && !referee.code; ++second) {
    now += Seconds(1);
    send(Tick{});
  }
  const JobStatus status = core.status();
  EXPECT_TRUE(status.state != JobState::kFailed || !status.faults.empty());
  EXPECT_LE(std::ssize(status.faults), status.restarts + 1) << "one cause for each generation";
  return referee.code;
}

TEST(RandomEvents, NeverBreakAPromiseAndAlwaysEnd) {
  std::set<ExitCode> seen;
  for (unsigned seed = 0; seed < 2000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const std::optional<ExitCode> code = play(seed);
    ASSERT_TRUE(code);
    seen.insert(*code);
  }
  EXPECT_EQ(seen.size(), 5) << "the events must lead to every way of ending";
}

}  // namespace
}  // namespace shardrun::launcher
