// The coordinator's decisions about nodes, and about programs.

#include <gmock/gmock.h>

#include "launcher/core/faults.h"
#include "tests/launcher/simulated_job.h"

namespace shardrun::launcher {
namespace {

using namespace protocol;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

/// Two workers on each node and no restarts, with the agents below `present` joined.
SimulatedJob job_of(const Membership& membership, int present) {
  SimulatedJob job(plan_for(2, 0, {}, membership));
  for (int agent = 0; agent < present; ++agent) job.send(arrival_of(agent, membership.runs_program));
  return job;
}

/// At step 4.
SimulatedJob training_on(int present, config::NodeRange nodes) {
  SimulatedJob job = job_of({.nodes = nodes, .last_call = Seconds(1)}, present);
  job.pass(1);
  job.train(1, 4);
  return job;
}

/// Those of the last generation, in the order of their ranks.
std::vector<int> agents_of(const SimulatedJob& job) {
  std::vector<int> agents;
  const StartGeneration start = job.all<StartGeneration>().back();
  for (const Slot& slot : start.slots) {
    if (slot.local_rank == 0) agents.push_back(slot.agent);
  }
  return agents;
}

void expect_refusal(const SimulatedJob& job, const std::string& words) {
  EXPECT_EQ(job.generation(), -1);
  ASSERT_EQ(job.exit_code(), ExitCode::kBadInput);
  EXPECT_THAT(job.faults().back().cause, HasSubstr(words));
}

TEST(Leases, APauseOfTheCoordinatorIsNotBlamedOnANode) {
  for (const bool at_once : {true, false}) {
    SimulatedJob job = training_on(2, {2, 2});
    job.now += Seconds(12);
    job.pass(at_once ? 0 : 5);
    job.send(AgentLost{1});
    job.send(LeaseEnded{1});
    job.reap();
    EXPECT_EQ(job.exit_code(), ExitCode::kFailed);
    EXPECT_THAT(describe(job.faults().back()),
                testing::StartsWith(at_once ? "the job failed at step 4: the coordinator was paused for 12 s"
                                            : "the node node8"));
  }
}

TEST(Gathering, RanksFollowTheNodeRanksAndNotTheOrderOfArrival) {
  SimulatedJob job = job_of({.nodes = {3, 3}}, 0);
  for (const auto& [agent, node_rank] : {std::pair(0, 0), std::pair(1, 2), std::pair(2, 1)}) {
    EXPECT_EQ(job.generation(), -1);
    AgentJoined joined = arrival_of(agent);
    joined.application.node_rank = node_rank;
    job.send(joined);
  }
  EXPECT_THAT(agents_of(job), ElementsAre(0, 2, 1));
}

TEST(Gathering, TheMissingAreNamedEarlyAndAtTheTimeout) {
  SimulatedJob job = job_of({.nodes = {3, 3}, .join_timeout = Seconds(20)}, 2);
  job.pass(4);
  EXPECT_THAT(job.console(), HasSubstr("needs 3 nodes, and has 2 (node7, node8); missing: node_rank 2"));
  job.pass(30);
  ASSERT_EQ(job.exit_code(), ExitCode::kFailed);
  EXPECT_THAT(job.faults().back().cause, HasSubstr("join_timeout"));
}

TEST(Gathering, AnElasticJobWaitsForMoreUntilTheLastCall) {
  SimulatedJob job = job_of({.nodes = {1, 3}}, 1);
  job.pass(4);
  job.send(arrival_of(1));
  job.pass(4);
  EXPECT_EQ(job.generation(), -1);
  job.pass(1);
  EXPECT_THAT(agents_of(job), ElementsAre(0, 1));
}

TEST(Gathering, AStrangerOrATwinIsTurnedAwayAndHarmsNothing) {
  SimulatedJob job = job_of({.nodes = {3, 3}}, 2);
  AgentJoined stranger = arrival_of(2);
  stranger.application.job_id = "another";
  job.send(stranger);
  job.send(AgentJoined{3, arrival_of(1).application});
  ASSERT_EQ(job.all<Dismiss>().size(), 2);
  EXPECT_TRUE(job.all<Dismiss>()[0].wrong_job);
  EXPECT_THAT(job.all<Dismiss>()[1].reason, HasSubstr("node8 has node_rank 1, and so has node8"));
  job.send(arrival_of(4));
  EXPECT_THAT(agents_of(job), ElementsAre(0, 1, 4));
}

TEST(Gathering, AnUnfitNodeEndsTheJobOnceTheOthersHaveHadTimeToCome) {
  for (const bool last_comes : {true, false}) {
    SimulatedJob job = job_of({.nodes = {3, 3}}, 1);
    AgentJoined unfit = arrival_of(1);
    (last_comes ? unfit.application.version : unfit.application.setup_error) = "0.0.1";
    job.send(unfit);
    EXPECT_EQ(job.exit_code(), std::nullopt);
    last_comes ? job.send(arrival_of(2)) : job.pass(3);
    expect_refusal(job, last_comes ? "node8 has shardrun version 0.0.1" : "node8 cannot take part: 0.0.1");
  }
}

TEST(Gathering, AListedHostThatFailsEndsTheJobOnlyIfItIsNeeded) {
  for (const int least : {2, 3}) {
    SimulatedJob job = job_of({.nodes = {least, 3}, .listed = {"node7", "node8", "node9"}}, 2);
    job.send(StarterEnded{2, "Connection refused"});
    const std::string words = "cannot start an agent on node9: Connection refused";
    if (least == 3) {
      expect_refusal(job, words);
    } else {
      EXPECT_THAT(job.console(), HasSubstr(words));
      EXPECT_THAT(agents_of(job), ElementsAre(0, 1));
    }
  }
}

TEST(Preflight, EveryPairIsTriedBothWaysAndAFindingEndsTheJob) {
  SimulatedJob job = job_of({.nodes = {3, 3}}, 2);
  job.findings[2] = {{"node9 cannot reach node8", 1}};
  job.send(arrival_of(2));
  std::set<std::pair<int, int>> pairs;
  for (const CheckNode& order : job.all<CheckNode>()) {
    for (const Peer& peer : order.peers) pairs.emplace(order.agent, peer.agent);
  }
  EXPECT_EQ(pairs, (decltype(pairs){{0, 1}, {0, 2}, {1, 0}, {1, 2}, {2, 0}, {2, 1}}));
  expect_refusal(job, "node9 cannot reach node8");
}

TEST(Preflight, ANodeThatDoesNotAnswerIsNamedWithinTenSeconds) {
  SimulatedJob job = job_of({.nodes = {2, 2}}, 1);
  job.mute = {1};
  job.send(arrival_of(1));
  job.pass(9.75);
  expect_refusal(job, "node8 did not finish its preflight");
}

TEST(Losing, TheRestGoOnWithTheSameBatchButOnlyOnceTheLeaseHasEnded) {
  SimulatedJob job = training_on(3, {2, 3});
  job.send(AgentLost{1});
  for (const int rank : {0, 1, 4, 5}) job.exit(rank, {.signal = SIGKILL});
  job.pass(9);
  EXPECT_EQ(job.generation(), 0) << "its workers may still be writing";
  job.send(LeaseEnded{1});

  EXPECT_THAT(agents_of(job), ElementsAre(0, 2));
  EXPECT_THAT(job.console(), HasSubstr("the node node8 (ranks 2-3) was lost at step 5"));
  job.join_all();
  EXPECT_EQ(job.all<Assignment>().back().world_size, 4);
  EXPECT_EQ(job.all<Assignment>().back().global_batch, 6 * kRowsPerRank);
}

TEST(Losing, TheNodeIsBlamedEvenIfItsSilentRanksWereNoticedFirst) {
  SimulatedJob job = training_on(2, {2, 2});
  job.beating[2] = job.beating[3] = false;
  job.pass(10);
  EXPECT_EQ(job.faults().at(0).kind, FaultKind::kFrozen);
  job.send(LeaseEnded{1});
  job.reap();
  EXPECT_EQ(job.exit_code(), ExitCode::kFailed);
  ASSERT_EQ(job.faults().size(), 1);
  EXPECT_THAT(describe(job.faults()[0]), HasSubstr("the node node8"));
  EXPECT_THAT(job.faults()[0].consequences, ElementsAre(0, 1));
}

TEST(Losing, BelowItsLeastAnElasticJobWaitsForAnother) {
  SimulatedJob job = training_on(2, {2, 3});
  job.send(LeaseEnded{1});
  job.reap();
  job.pass(60);
  EXPECT_EQ(job.core.status().state, JobState::kRecovering);
  job.send(AgentJoined{2, arrival_of(1).application});
  EXPECT_THAT(agents_of(job), ElementsAre(0, 2));
}

TEST(Losing, ASpareStepsIn) {
  SimulatedJob job = training_on(2, {2, 2});
  job.send(arrival_of(2));
  EXPECT_THAT(job.console(), HasSubstr("node9 joined a job that is full"));
  EXPECT_THAT(job.all<Requests>(), IsEmpty());
  job.send(LeaseEnded{1});
  job.reap();
  EXPECT_THAT(agents_of(job), ElementsAre(0, 2));
}

TEST(Arriving, ANodeIsTakenInAfterACheckpointAndUsesNoRestart) {
  SimulatedJob job = training_on(1, {1, 2});
  job.send(arrival_of(1));
  ASSERT_TRUE(job.all<Requests>().at(0).stop);
  EXPECT_THAT(job.all<KillWorkers>(), IsEmpty());
  job.finish_all(Outcome::kStopped);

  EXPECT_THAT(agents_of(job), ElementsAre(0, 1));
  EXPECT_THAT(job.faults(), IsEmpty());
  job.join_all();
  EXPECT_EQ(job.all<Assignment>().back().global_batch, 2 * kRowsPerRank);
}

TEST(Arriving, AnUnfitOrALateNodeDisturbsNothing) {
  SimulatedJob job = training_on(1, {1, 3});
  job.findings[0] = {{"node7 cannot reach node8", 1}};
  job.send(arrival_of(1));
  EXPECT_EQ(job.all<Dismiss>().at(0).agent, 1);
  job.findings.clear();

  AgentJoined with_gpus = arrival_of(2);
  with_gpus.application.node.gpus = 2;
  job.send(with_gpus);
  EXPECT_THAT(job.all<Dismiss>().at(1).reason, HasSubstr("node9 has GPUs"));

  job.finish_step(100);
  job.send(arrival_of(3));
  job.pass(1);
  EXPECT_THAT(job.all<Requests>(), IsEmpty());
}

TEST(Leaving, ASignalledNodeGoesAfterACheckpoint) {
  SimulatedJob job = training_on(3, {2, 3});
  job.send(AgentSignalled{1, SIGTERM});
  job.report(3, Signalled{SIGTERM});
  EXPECT_TRUE(job.all<Requests>().at(0).stop);
  EXPECT_THAT(job.all<Dismiss>(), IsEmpty()) << "its ranks have shards to save";
  job.finish_all(Outcome::kStopped);
  EXPECT_EQ(job.all<Dismiss>().at(0).code, ExitCode::kStopped);
  EXPECT_THAT(agents_of(job), ElementsAre(0, 2));
}

TEST(Leaving, TheJobStopsIfItCannotDoWithoutTheNodeOrTheSignalIsForAll) {
  const std::vector<std::vector<Event>> cases = {{AgentSignalled{1, SIGTERM}, AgentSignalled{2, SIGTERM}},
                                                 {AgentSignalled{1, SIGTERM}, StopAsked{"SIGTERM", SIGTERM}},
                                                 {AgentSignalled{1, SIGUSR1}},
                                                 {WorkerEvent{0, 0, Report(Signalled{SIGTERM})}}};
  for (const std::vector<Event>& events : cases) {
    SimulatedJob job = training_on(3, {2, 3});
    for (const Event& event : events) job.send(event);
    job.finish_all(Outcome::kStopped);
    EXPECT_EQ(job.exit_code(), ExitCode::kStopped);
  }
}

TEST(Leaving, ASpareJustGoes) {
  SimulatedJob job = training_on(3, {2, 2});
  job.send(AgentSignalled{2, SIGINT});
  EXPECT_EQ(job.all<Dismiss>().at(0).agent, 2);
  EXPECT_THAT(job.all<Requests>(), IsEmpty());
}

SimulatedJob program_with(int max_restarts) {
  SimulatedJob job(plan_for(2, max_restarts, {}, {.runs_program = true}));
  job.send(arrival_of(0, /*runs_program=*/true));
  job.send(SparePort{0, 1234});
  for (const int rank : {0, 1}) job.from(rank, Spawned{1000 + rank});
  return job;
}

TEST(Program, OwesNoHeartbeatsAndSucceedsWhenAllHaveExited) {
  SimulatedJob job = program_with(0);
  job.exit(1, {});
  job.pass(1000);
  EXPECT_EQ(job.exit_code(), std::nullopt);
  job.exit(0, {});
  EXPECT_EQ(job.exit_code(), ExitCode::kSucceeded);
}

TEST(Program, IsAskedBeforeItIsKilledAndRestartsOnANewPort) {
  SimulatedJob job = program_with(1);
  job.send(SparePort{0, 5678});
  job.exit(1, {.code = 3});
  job.pass(29);
  EXPECT_EQ(job.all<KillWorkers>().back().signal, SIGTERM);
  job.pass(2);
  EXPECT_EQ(job.all<KillWorkers>().back().signal, SIGKILL);
  job.reap();
  const StartGeneration again = job.all<StartGeneration>().back();
  EXPECT_EQ(std::pair(again.restarts, again.master_port), std::pair(1, 5678));
  EXPECT_THAT(job.console(), HasSubstr("rank 1 on node7 failed: exited with code 3"));
}

TEST(Program, OnceAttachedShowsItsStepsAndHangsOnlyIfARankWaits) {
  SimulatedJob job = program_with(0);
  job.join_all();
  job.finish_step(7);
  job.pass(400);
  EXPECT_EQ(job.core.status().step, 7);
  EXPECT_THAT(job.faults(), IsEmpty());
  ++job.beats[0].rounds;
  job.pass(301);
  EXPECT_EQ(job.faults().at(0).rank, 1);
}

SimulatedJob program_that_can_save() {
  SimulatedJob job = program_with(0);
  job.join_all();
  job.report(0, SaveObstacle{});
  job.finish_step(7);
  return job;
}

TEST(Program, ThatCanSaveGetsItsSignalOnlyOnceEveryRankHasSaved) {
  SimulatedJob job = program_that_can_save();
  job.send(StopAsked{"SIGUSR1", SIGUSR1});
  EXPECT_TRUE(job.all<Requests>().back().stop);
  for (Heartbeat& beat : job.beats) beat.position.phase = Phase::kSaving;
  job.pass(200);
  job.report(0, Finished{Outcome::kStopped});
  EXPECT_THAT(job.all<KillWorkers>(), IsEmpty());
  job.report(1, Finished{Outcome::kStopped});
  EXPECT_EQ(job.all<KillWorkers>().back().signal, SIGUSR1);
  job.reap();
  EXPECT_EQ(job.exit_code(), ExitCode::kStopped);
  EXPECT_THAT(job.faults(), IsEmpty());
}

TEST(Program, ThatEndsNoStepIsStoppedAllTheSame) {
  SimulatedJob job = program_that_can_save();
  job.send(StopAsked{"stop request"});
  job.pass(29);
  EXPECT_THAT(job.all<KillWorkers>(), IsEmpty());
  job.pass(2);
  EXPECT_EQ(job.all<KillWorkers>().back().signal, SIGTERM);
  EXPECT_THAT(job.console(), HasSubstr("cannot save"));
}

TEST(Program, ThatCannotSaveIsNotAskedTo) {
  SimulatedJob job = program_that_can_save();
  job.report(0, SaveObstacle{"it has no folder"});
  job.send(SaveAsked{});
  job.send(StopAsked{"stop request"});
  EXPECT_THAT(job.all<Requests>(), IsEmpty());
  EXPECT_EQ(job.core.status().cannot_save, "it has no folder");
  EXPECT_EQ(job.all<KillWorkers>().back().signal, SIGTERM);
}

TEST(Program, WhoseRankNeverJoinsIsNamed) {
  SimulatedJob job = program_with(0);
  job.join(0);
  job.beats[0].waits_for_store = true;
  job.pass(301);
  EXPECT_EQ(job.faults().at(0).rank, 1);
  EXPECT_THAT(job.faults().at(0).cause, HasSubstr("wait for it to join"));
}

TEST(Program, ThatASchedulersSignalReachedFirstHasStopped) {
  SimulatedJob job = program_with(0);
  job.join_all();
  job.finish_step(7);
  job.exit(1, {.signal = SIGTERM});
  job.send(StopAsked{"SIGTERM", SIGTERM});
  job.reap();
  EXPECT_EQ(job.exit_code(), ExitCode::kStopped);
}

}  // namespace
}  // namespace shardrun::launcher
