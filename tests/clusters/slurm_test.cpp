#include "launcher/sites/slurm.h"

#include "launcher/sites/host_list.h"
#include "launcher/sites/scontrol.h"
#include "proto/worker_process.h"
#include "tests/clusters/refusal.h"

namespace shardrun::launcher {
namespace {

using test::is_refused;
using testing::ElementsAre;

/// The last task of a step.
Environment task(Environment changes = {}) {
  changes.merge(Environment{{"SLURM_JOB_ID", "7"},
                            {"SLURM_STEP_ID", "2"},
                            {"SLURM_JOB_NODELIST", "n[07-12]"},
                            {"SLURM_STEP_NODELIST", "n[09-11]"},
                            {"SLURM_STEP_TASKS_PER_NODE", "4(x2),1"},
                            {"SLURM_PROCID", "8"},
                            {"SLURM_NODEID", "2"}});
  return changes;
}

TEST(HostList, KeepsOrderAndPadding) {
  EXPECT_THAT(expand_host_list("n[08-10,3]", ""), ElementsAre("n08", "n09", "n10", "n3"));
  EXPECT_THAT(expand_host_list("r[1-2]n[9-10].ib x,,y", ""),
              ElementsAre("r1n9.ib", "r1n10.ib", "r2n9.ib", "r2n10.ib", "x", "y"));
  EXPECT_THAT(expand_counts("4(x2),1", ""), ElementsAre(4, 4, 1));
}

TEST(HostList, RefusesWhatIsMalformedOrHuge) {
  for (const char* list : {"", "n[3-1]", "n[1", "n1]", "n[]", "n[a]", "n[1-]", "n[[1]]", "n[0-2147483647]",
                           "n[0-99999999999]", "a[1-999]b[1-999]", "a[1-40000],b[1-40000]"}) {
    EXPECT_THAT([&] { expand_host_list(list, "LIST"); }, is_refused("LIST is '")) << list;
  }
  for (const char* list : {"x", "4(x", "4(x)", "4(2)", "-1", "1(x999999999)"}) {
    EXPECT_THAT([&] { expand_counts(list, "LIST"); }, is_refused("LIST is '")) << list;
  }
}

TEST(Slurm, OnlyATaskOfSrunIsInAStep) {
  EXPECT_EQ(slurm_step(task()), "7.2");
  EXPECT_FALSE(slurm_step(task({{"SLURM_STEP_ID", ""}})));
  EXPECT_FALSE(slurm_step(task({{"SLURM_STEP_ID", "4294967290"}})));
  EXPECT_FALSE(slurm_step(task({{protocol::kProgramVariable, "1"}})));
}

TEST(Slurm, SeveralTasksOnAnyNodeMakeEachTaskOneWorker) {
  const Site site = site_in_step({}, 0, task({{"SLURM_RESTART_COUNT", "3"}}));
  EXPECT_EQ(site.share.name, "n11");
  EXPECT_EQ(site.share.workers, 1);
  EXPECT_TRUE(site.share.is_task);
  EXPECT_EQ(site.cluster.node_rank, 8);
  EXPECT_EQ(site.cluster.nnodes->min, 9);
  EXPECT_EQ(site.cluster.rdzv_id, "7.2.3");
}

TEST(Slurm, OneTaskOnEachNodeStartsThatNodesWorkers) {
  const Environment environment = task({{"SLURM_STEP_TASKS_PER_NODE", "1(x3)"}, {"SLURM_PROCID", "2"}});
  const Site site = site_in_step({.nnodes = {{2, 8}}}, 4, environment);
  EXPECT_EQ(site.share.workers, 0);
  EXPECT_FALSE(site.share.is_task);
  EXPECT_EQ(site.cluster.nnodes->min, 2);
  EXPECT_EQ(site.cluster.nnodes->max, 3);
}

TEST(Slurm, SettingsThatDisagreeWithTheStepAreRefused) {
  EXPECT_THAT([] { site_in_step({}, 4, task()); }, is_refused("srun started 1 task on n11"));
  EXPECT_THAT([] { site_in_step({.nnodes = {{4, 4}}}, 0, task()); }, is_refused("nnodes is 4"));
  EXPECT_THAT([] { site_in_step({}, 0, task({{"SLURM_PROCID", "9"}})); }, is_refused("SLURM_PROCID is '9'"));
  EXPECT_THAT([] { site_in_step({}, 0, task({{"SLURM_STEP_NODELIST", "n1"}})); }, is_refused("does not fit"));
}

TEST(Slurm, ACancelledJobIsNotRequeued) {
  EXPECT_TRUE(needs_requeue({{"JobState", "RUNNING"}, {"Restarts", "1"}}, 1));
  EXPECT_TRUE(needs_requeue({{"JobState", "COMPLETING"}, {"Reason", "TimeLimit"}}, 0));
  EXPECT_TRUE(needs_requeue({{"JobState", "COMPLETING"}, {"PreemptTime", "2026-01-02T03:04:05"}}, 0));
  EXPECT_FALSE(needs_requeue({{"JobState", "COMPLETING"}, {"Reason", "None"}, {"PreemptTime", "None"}}, 0));
  EXPECT_FALSE(needs_requeue({{"JobState", "CANCELLED"}}, 0));
  EXPECT_FALSE(needs_requeue({{"JobState", "COMPLETING"}, {"Reason", "TimeLimit"}, {"Restarts", "1"}}, 0));
}

}  // namespace
}  // namespace shardrun::launcher
