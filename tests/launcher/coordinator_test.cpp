#include <gmock/gmock.h>

#include "tests/launcher/simulated_job.h"

namespace shardrun::launcher {
namespace {

using namespace protocol;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

TEST(Coordinator, AHealthyJobEndsWithTheResultsOfRankZero) {
  SimulatedJob job(3);
  EXPECT_EQ(job.core.status().state, JobState::kStarting);
  EXPECT_THAT(job.core.status().workers, IsEmpty()) << "a worker is listed only once it has a pid";
  job.train(1, 4);
  EXPECT_EQ(job.core.status().state, JobState::kRunning);
  job.finish_all(Outcome::kSucceeded);

  EXPECT_EQ(job.exit_code(), ExitCode::kSucceeded);
  EXPECT_EQ(job.all<EndJob>().back().results.at("rank"), 0);
  EXPECT_EQ(job.all<StepMetrics>().size(), 4);
  EXPECT_THAT(job.all<KillWorkers>(), IsEmpty());
  const Assignment last = job.all<Assignment>().back();
  EXPECT_EQ(std::tuple(last.rank, last.world_size, last.generation, last.threads), std::tuple(2, 3, 0, 2));
}

TEST(Coordinator, AWorkerThatLingersAfterFinishingIsKilledAndTheJobSucceeds) {
  SimulatedJob job(1);
  job.train(1, 2);
  job.report(0, Finished{});
  job.pass(6);
  ASSERT_EQ(job.all<KillWorkers>().size(), 1);
  job.reap();
  EXPECT_EQ(job.exit_code(), ExitCode::kSucceeded);
}

TEST(Coordinator, ARestartWaitsForTheOldWorkersAndForNothingElse) {
  SimulatedJob job(2);
  job.train(1, 4);
  job.exit(1, {.signal = SIGKILL, .position = {Phase::kBackward, 7}});
  EXPECT_EQ(job.core.status().state, JobState::kRecovering);
  EXPECT_EQ(job.generation(), 0);
  job.exit(0, {.signal = SIGKILL});
  EXPECT_EQ(job.generation(), 1);
  EXPECT_THAT(job.console(), HasSubstr("rank 1 on node7 failed at step 7 (backward): killed by SIGKILL"));

  job.join_all();
  EXPECT_TRUE(job.all<Assignment>().back().training_began);
  EXPECT_FALSE(job.all<Assignment>().front().training_began);
}

TEST(Coordinator, ARestartBeforeTrainingDoesNotClaimThatTrainingBegan) {
  SimulatedJob job(2);
  job.join_all();
  job.reap();
  job.join_all();
  EXPECT_EQ(job.all<Assignment>().back().generation, 1);
  EXPECT_FALSE(job.all<Assignment>().back().training_began);
}

TEST(Coordinator, AWorkerThatGoesBackToItsStartJoinsAgainAndMayBeSilentMeanwhile) {
  SimulatedJob job(2);
  job.join_all();
  for (const protocol::Phase phase : {protocol::Phase::kData, protocol::Phase::kStarting}) {
    EXPECT_FALSE(job.core.admits(0, 1));
    job.report(1, protocol::Heartbeat{.position = {.phase = phase}, .moves = ++job.beats[1].moves});
  }
  job.beating[1] = false;
  job.pass(30);
  ASSERT_TRUE(job.core.admits(0, 1));

  job.join(1);
  EXPECT_EQ(job.all<Assignment>().back().generation, 0);
  EXPECT_TRUE(job.core.status().faults.empty());
}

TEST(Coordinator, AnOlderGenerationIsRefused) {
  SimulatedJob job(2);
  job.train(1, 4);
  job.reap();
  EXPECT_FALSE(job.core.admits(0, 0));
  EXPECT_FALSE(job.core.admits(1, 2));
  job.train(3, 3);
  EXPECT_FALSE(job.core.admits(1, 0)) << "a rank joins once";

  job.actions = {StartGeneration{1}};
  job.send(WorkerEvent{0, 0, Report(StepMetrics{.step = 5})});
  job.send(WorkerEvent{0, 1, Report(Failed{.cause = "stale"})});
  EXPECT_EQ(job.actions.size(), 1);
}

TEST(Coordinator, ALostPeerWaitsForTheTrueCause) {
  SimulatedJob job(3, 0);
  job.train(1, 4);
  job.report(0, Failed{Failure::kLostPeer, "connection reset"});
  job.exit(0, {.code = 1});
  job.pass(1);
  EXPECT_THAT(job.all<KillWorkers>(), IsEmpty());
  job.exit(2, {.signal = SIGSEGV, .log_tail = "last words"});
  job.reap();

  EXPECT_EQ(job.exit_code(), ExitCode::kFailed);
  ASSERT_EQ(job.faults().size(), 1);
  EXPECT_EQ(job.faults()[0].rank, 2);
  EXPECT_THAT(job.faults()[0].cause, HasSubstr("SIGSEGV"));
  EXPECT_EQ(job.faults()[0].log_tail, "last words");
  EXPECT_THAT(job.faults()[0].consequences, ElementsAre(0, 1));
}

TEST(Coordinator, ALostPeerWithoutACauseLeavesSuspects) {
  SimulatedJob job(3, 0);
  job.train(1, 4);
  job.report(1, Failed{Failure::kLostPeer, "connection reset"});
  job.pass(6);
  ASSERT_EQ(job.faults().size(), 1);
  EXPECT_EQ(job.faults()[0].rank, std::nullopt);
  EXPECT_THAT(job.faults()[0].suspects, ElementsAre(0, 2));
}

TEST(Coordinator, BadInputIsNeverRetried) {
  SimulatedJob job(2);
  job.join_all();
  job.report(1, Failed{Failure::kBadInput, "no such column"});
  job.reap();
  EXPECT_EQ(job.exit_code(), ExitCode::kBadInput);
  EXPECT_EQ(job.generation(), 0);
}

TEST(Coordinator, AnErrorThatRepeatsEndsTheJobAndIsLeftForTheLastLine) {
  SimulatedJob job(2);
  for (const int rank : {0, 1}) {
    job.train(1, 4);
    job.report(rank, Failed{.cause = "index 9 is out of range"});
    job.reap();
  }
  EXPECT_EQ(job.exit_code(), ExitCode::kFailed);
  EXPECT_EQ(job.core.status().restarts, 1);
  EXPECT_THAT(job.console(), Not(HasSubstr("index 9")));
}

TEST(Coordinator, AnErrorThatDoesNotRepeatIsToldOnceItsStepIsPassed) {
  SimulatedJob job(2);
  job.train(1, 4);
  job.report(1, Failed{.cause = "a passing glitch"});
  job.reap();
  job.train(1, 6);
  EXPECT_THAT(job.console(), HasSubstr("a passing glitch"));
}

TEST(Coordinator, KillsAtOneStepAreRetriedUpToTheLimit) {
  SimulatedJob job(2, 3);
  for (int kills = 0; kills < 4; ++kills) {
    EXPECT_EQ(job.exit_code(), std::nullopt);
    job.train(1, 4);
    job.reap();
  }
  EXPECT_EQ(job.exit_code(), ExitCode::kFailed);
  EXPECT_EQ(job.core.status().restarts, 3);
}

TEST(Coordinator, ALaterCheckpointRefillsTheRestarts) {
  SimulatedJob job(1, 1);
  for (int step = 10; step <= 50; step += 10) {
    job.train(step - 9, step);
    job.report(0, CheckpointSaved{step});
    job.reap();
  }
  EXPECT_EQ(job.exit_code(), std::nullopt);
  const StartGeneration last = job.all<StartGeneration>().back();
  EXPECT_EQ(std::pair(last.restarts, last.max_restarts), std::pair(5, 5)) << "none is left for now";

  // As after a damaged checkpoint.
  job.train(41, 50);
  job.report(0, CheckpointSaved{50});
  job.reap();
  EXPECT_EQ(job.exit_code(), ExitCode::kFailed);
}

TEST(Coordinator, AnErrorRepeatsUntilACheckpointHasPassedItsStep) {
  SimulatedJob job(1);
  const auto fail_after = [&](int first, int saved, int last) {
    job.train(first, last);
    job.report(0, CheckpointSaved{saved});
    job.report(0, Failed{.cause = "broken"});
    job.reap();
  };
  for (const int step : {10, 20}) {
    job.join_all();
    job.report(0, Failed{.cause = "the hub did not answer at start-up"});
    job.reap();
    fail_after(step - 9, step, step + 15);
  }
  EXPECT_EQ(job.exit_code(), std::nullopt);
  fail_after(21, 30, 35);
  EXPECT_EQ(job.exit_code(), ExitCode::kFailed);
  EXPECT_THAT(job.console(), HasSubstr("the same fault came back"));
}

TEST(Coordinator, ALostFolderExplainsAWorkersErrorAndCancelsTheRestart) {
  SimulatedJob job(2);
  job.train(1, 4);
  job.report(0, Failed{.cause = "cannot create a shard"});
  job.send(CoordinatorFailed{"the folder is gone"});
  job.reap();
  EXPECT_EQ(std::pair(job.exit_code(), job.generation()), std::pair(std::optional(ExitCode::kFailed), 0));
  ASSERT_EQ(job.faults().size(), 1);
  EXPECT_EQ(job.faults()[0].cause, "the folder is gone");
}

TEST(Coordinator, TheOutOfMemoryKillerIsNamedAndItsRepeatEndsTheJob) {
  SimulatedJob job(1);
  for (int kills = 0; kills < 2; ++kills) {
    job.train(1, 1);
    job.exit(0, {.signal = SIGKILL, .out_of_memory = true});
  }
  EXPECT_EQ(job.exit_code(), ExitCode::kFailed);
  EXPECT_THAT(job.faults().back().cause, HasSubstr("out-of-memory"));
}

TEST(Coordinator, ExitingWithZeroBeforeFinishingIsAFault) {
  SimulatedJob job(1, 0);
  job.train(1, 1);
  job.exit(0, {.code = 0});
  EXPECT_EQ(job.exit_code(), ExitCode::kFailed);
}

TEST(Coordinator, AWorkerThatOutlastsItsKillDoesNotHoldTheJobForEver) {
  SimulatedJob job(2, 0);
  job.train(1, 1);
  job.exit(0, {.signal = SIGKILL});
  job.pass(31);
  EXPECT_EQ(job.exit_code(), ExitCode::kFailed);
}

TEST(Coordinator, ALostAgentEndsTheJob) {
  SimulatedJob job(2);
  job.train(1, 1);
  job.send(AgentLost{0});
  job.send(LeaseEnded{0});
  EXPECT_EQ(job.exit_code(), ExitCode::kFailed);
  EXPECT_EQ(job.faults().back().host, "node7");
}

TEST(Coordinator, ANoteIsShownOnceForAllRanksAndGenerations) {
  SimulatedJob job(2);
  for (int generation = 0; generation < 2; ++generation) {
    job.join_all();
    job.report(0, Note{"from scratch"});
    job.report(1, Note{"from scratch"});
    job.reap();
  }
  EXPECT_EQ(job.console().find("from scratch"), job.console().rfind("from scratch"));
  EXPECT_THAT(job.console(), HasSubstr("from scratch"));
}

TEST(Stopping, EveryWayOfAskingMakesOneRequest) {
  SimulatedJob job(2);
  job.train(1, 4);
  job.report(1, Signalled{SIGUSR1});
  job.send(StopAsked{"SIGTERM"});
  job.send(StopAsked{"SIGTERM"});
  job.send(Interrupted{});
  job.send(Interrupted{});
  ASSERT_EQ(job.all<Requests>().size(), 1);
  EXPECT_TRUE(job.all<Requests>()[0].stop);
  EXPECT_THAT(job.all<KillWorkers>(), IsEmpty()) << "two SIGINTs at one moment are one Ctrl-C";

  for (int second = 0; second < 1000; ++second) {
    ++job.beats[0].moves;
    job.pass(1);
  }
  job.finish_all(Outcome::kStopped);
  EXPECT_EQ(job.exit_code(), ExitCode::kStopped) << "a slow save is waited for";
}

TEST(Stopping, ASecondCtrlCQuits) {
  SimulatedJob job(2);
  job.train(1, 4);
  job.send(Interrupted{});
  job.pass(0.25);
  job.send(Interrupted{});
  EXPECT_EQ(job.all<KillWorkers>().size(), 1);
  job.pass(0.75);
  EXPECT_EQ(job.exit_code(), ExitCode::kQuit);
}

TEST(Stopping, BeforeTrainingNothingIsWaitedFor) {
  SimulatedJob job(2);
  job.join(0);
  job.send(StopAsked{"SIGTERM"});
  job.reap();
  EXPECT_EQ(job.exit_code(), ExitCode::kStopped);
  EXPECT_THAT(job.faults(), IsEmpty());
}

TEST(Stopping, ADeathWhileStoppingFailsUnlessAllWasSaved) {
  for (const int saved : {3, 4}) {
    SimulatedJob job(2);
    job.train(1, 4);
    job.send(StopAsked{"SIGTERM"});
    job.report(0, CheckpointSaved{saved});
    job.reap();
    EXPECT_EQ(job.exit_code(), saved == 4 ? ExitCode::kStopped : ExitCode::kFailed);
    EXPECT_EQ(job.generation(), 0);
  }
}

TEST(Stopping, AStopCancelsARestart) {
  SimulatedJob job(2);
  job.train(1, 4);
  job.exit(0, {.signal = SIGKILL});
  job.send(StopAsked{"SIGTERM"});
  job.reap();
  EXPECT_EQ(job.exit_code(), ExitCode::kStopped);
  EXPECT_EQ(job.generation(), 0);
}

TEST(Saving, ARequestOutlivesARestartUntilItIsMet) {
  SimulatedJob job(1);
  job.train(1, 4);
  job.send(SaveAsked{});
  job.reap();
  job.train(1, 1);
  ASSERT_EQ(job.all<Requests>().size(), 2);
  EXPECT_EQ(job.all<Requests>().back().saves, 1);
  job.report(0, CheckpointSaved{1});
  job.reap();
  job.train(2, 2);
  EXPECT_EQ(job.all<Requests>().size(), 2);
}

TEST(Health, ASilentWorkerIsMentionedEarlyAndBlamedAtTheTimeout) {
  SimulatedJob job(3);
  job.train(1, 4);
  job.beating[1] = false;
  job.pass(9.5);
  EXPECT_THAT(job.console(), HasSubstr("waiting for rank 1 at step 5 (forward)"));
  EXPECT_THAT(job.core.status().waiting_for, ElementsAre(1));
  EXPECT_THAT(job.faults(), IsEmpty());
  job.pass(0.5);
  job.exit(1, {.signal = SIGKILL, .position = {Phase::kOptimizer, 6}});

  ASSERT_EQ(job.faults().size(), 1);
  const Fault fault = job.faults()[0];
  EXPECT_EQ(std::tuple(fault.kind, fault.rank, fault.position.step), std::tuple(FaultKind::kFrozen, 1, 6));
}

TEST(Health, StepsThatAreAllSlowGetOneWarning) {
  SimulatedJob job(2);
  job.train(1, 1);
  for (int step = 2; step < 6; ++step) {
    job.pass(40);
    job.finish_step(step);
  }
  EXPECT_EQ(job.all<Say>().size(), 1);
  job.pass(100);
  EXPECT_EQ(job.all<Say>().size(), 2);
}

TEST(Health, APauseOfTheWholeMachineIsNoFault) {
  SimulatedJob job(2);
  job.train(1, 4);
  job.now += Seconds(3600);
  job.send(Tick{});
  job.pass(1);
  EXPECT_THAT(job.faults(), IsEmpty());
  EXPECT_EQ(job.console(), "");
}

TEST(Health, AWorkerThatIsStillLoadingGetsLongerUnlessItIsSuspended) {
  SimulatedJob job(2);
  job.join(0);
  job.from(1, Spawned{7});
  job.pass(100);
  EXPECT_THAT(job.faults(), IsEmpty());
  job.from(1, Suspended{});
  job.pass(10);
  ASSERT_EQ(job.faults().size(), 1);
  EXPECT_THAT(job.faults()[0].cause, HasSubstr("SIGSTOP"));
}

/// The fault of three ranks that stand still after `change` to their heartbeats.
Fault hang_after(const std::function<void(std::vector<Heartbeat>&)>& change) {
  SimulatedJob job(3, 0, {.step = Seconds(20)});
  job.train(1, 4);
  change(job.beats);
  job.pass(19);
  EXPECT_THAT(job.faults(), IsEmpty());
  EXPECT_THAT(job.console(), HasSubstr("waiting for rank"));
  job.pass(2);
  return job.faults().at(0);
}

TEST(Health, AHangIsBlamedOnTheRankThatIsBehind) {
  EXPECT_EQ(hang_after([](auto& beats) { ++beats[0].rounds, ++beats[2].rounds; }).rank, 1);
  EXPECT_EQ(hang_after([](auto& beats) { ++beats[0].enqueued, beats[1].enqueued += 3; }).rank, 2);
  EXPECT_EQ(hang_after([](auto& beats) { ++beats[1].reached, ++beats[2].reached; }).rank, 0) << "its device";
  EXPECT_EQ(hang_after([](auto& beats) { beats[0].waits_for_store = beats[1].waits_for_store = true; }).rank,
            2);
}

TEST(Health, AHangWithoutOneLaggardListsSuspects) {
  const Fault fault = hang_after([](auto& beats) { ++beats[1].rounds; });
  EXPECT_EQ(fault.rank, std::nullopt);
  EXPECT_THAT(fault.suspects, ElementsAre(0, 2));
  EXPECT_THAT(fault.consequences, ElementsAre(1));
}

/// Two seconds a step, of which each rank waits for the given share.
std::optional<Straggler> straggler_after(const std::vector<std::vector<double>>& waits_by_step) {
  SimulatedJob job(3);
  job.train(1, 1);
  for (int step = 2; const std::vector<double>& waits : waits_by_step) {
    job.pass(2);
    for (int rank = 0; rank < 3; ++rank) {
      job.beats[rank].seconds += 2;
      job.beats[rank].waited_seconds += 2 * waits[rank];
    }
    job.finish_step(step++);
  }
  return job.core.status().straggler;
}

TEST(Health, OnlyAPersistentStragglerIsPointedOut) {
  const std::vector<double> even = {0.1, 0.15, 0.05};
  const std::vector<double> one_slow = {0.5, 0, 0.5};
  const std::vector<double> two_slow = {0.5, 0.5, 0};
  const std::optional<Straggler> found = straggler_after({one_slow, one_slow, one_slow});
  ASSERT_TRUE(found);
  EXPECT_EQ(found->rank, 1);
  EXPECT_DOUBLE_EQ(found->slowdown, 2);
  EXPECT_FALSE(straggler_after({even, even, even, even}));
  EXPECT_FALSE(straggler_after({one_slow, two_slow, one_slow, two_slow}));
  EXPECT_FALSE(straggler_after({one_slow, one_slow, one_slow, even}));
}

}  // namespace
}  // namespace shardrun::launcher
