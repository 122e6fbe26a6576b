#include <csignal>
#include <cstdlib>

#include <gmock/gmock.h>
#include <sys/stat.h>

#include "launcher/agent/checks.h"
#include "launcher/agent/inventory.h"
#include "launcher/agent/lease_keeper.h"
#include "launcher/agent/oom_watch.h"
#include "launcher/core/leases.h"
#include "launcher/system/network.h"
#include "runtime/base/error.h"
#include "tests/support/temp_folder.h"

namespace shardrun::launcher {
namespace {

using namespace std::chrono_literals;
using config::DeviceChoice;
using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

GpuCount count_with(const char* behaviour, std::chrono::milliseconds patience = std::chrono::minutes(2)) {
  ::setenv("FAKE_DRIVER", behaviour, 1);
  return count_gpus(FAKE_DRIVER_PATH, patience);
}

TEST(Inventory, TakesTheDriversCount) {
  const GpuCount three = count_with("3");
  EXPECT_EQ(three.gpus, 3);
  EXPECT_EQ(three.ids.at(2), "a2" + std::string(30, '0'));
  ::setenv("CUDA_VISIBLE_DEVICES", "GPU-f00d", 1);
  EXPECT_THAT(count_with("-100").reason, HasSubstr("CUDA_VISIBLE_DEVICES='GPU-f00d'"));
  EXPECT_THAT(count_gpus("libno-such-driver.so", std::chrono::minutes(2)).reason,
              HasSubstr("no NVIDIA driver"));
}

TEST(Inventory, OutlivesABadDriver) {
  EXPECT_THAT([] { count_with("hang", std::chrono::milliseconds(50)); },
              ThrowsMessage<InputError>(HasSubstr("did not answer")));
  EXPECT_THAT([] { count_with("crash"); }, ThrowsMessage<InputError>(HasSubstr("crashed")));
  EXPECT_THAT([] { count_with("-803"); }, ThrowsMessage<InputError>(HasSubstr("803")));
  ::setenv("CUDA_VISIBLE_DEVICES", "", 1);
  EXPECT_EQ(count_with("crash").gpus, 0);
  ::unsetenv("CUDA_VISIBLE_DEVICES");
}

TEST(Inventory, SlotsAreIndicesAmongTheVisibleGpus) {
  EXPECT_EQ(select_devices(nullptr, {0, 2}), "0,2");
  EXPECT_EQ(select_devices("7,4,5", {0, 2}), "7,5");
  EXPECT_EQ(select_devices("GPU-f00d,MIG-beef", {1}), "MIG-beef");
  EXPECT_THAT([] { select_devices("4,5", {2}); }, ThrowsMessage<InputError>(HasSubstr("'4,5'")));
}

TEST(OomWatch, RemembersAKillForOneAgeing) {
  const test::TempFolder proc;
  OomWatch watch(proc.write("vmstat", "pgfault 9\noom_kill 4\n"));
  EXPECT_FALSE(watch.killed_lately());
  proc.write("vmstat", "pgfault 10\noom_kill 5\n");
  watch.age();
  EXPECT_TRUE(watch.killed_lately());
  watch.age();
  EXPECT_FALSE(watch.killed_lately());
}

TEST(Placement, GivesEachGpuAWorkerAndEachWorkerAShareOfTheCores) {
  const std::vector<Slot> slots = place_workers({}, {{.cores = 13, .gpus = 4}, {.cores = 1, .gpus = 2}});
  ASSERT_EQ(slots.size(), 6);
  EXPECT_EQ(std::tuple(slots[3].agent, slots[3].gpu, slots[3].threads), std::tuple(0, 3, 3));
  EXPECT_EQ(std::tuple(slots[4].agent, slots[4].gpu, slots[4].threads), std::tuple(1, 0, 1));
}

TEST(Placement, UsesTheCpuWhereAskedOrAlone) {
  for (const auto& [device, gpus] : {std::pair(DeviceChoice::kCpu, 4), std::pair(DeviceChoice::kAuto, 0)}) {
    const std::vector<Slot> slots =
        place_workers({.device = device}, {{.gpus = gpus, .threads_per_worker = 7}});
    ASSERT_EQ(slots.size(), 1);
    EXPECT_EQ(slots[0].gpu, std::nullopt);
    EXPECT_EQ(slots[0].threads, 7);
  }
}

TEST(Placement, RefusesGpusThatAreNotThere) {
  EXPECT_THROW(place_workers({.device = DeviceChoice::kCuda}, {{}}), InputError);
  EXPECT_THROW(place_workers({.collectives = config::Transport::kNccl}, {{}}), InputError);
  EXPECT_THAT([] { place_workers({.nproc_per_node = 3}, {{.gpus = 2}}); },
              ThrowsMessage<InputError>(HasSubstr("only 2 GPUs")));
  EXPECT_THAT([] { place_workers({}, {{.host = "a", .gpus = 2}, {.host = "b"}}); },
              ThrowsMessage<InputError>(HasSubstr("a has GPUs, but b has none")));
}

TEST(Placement, RanksShareTheFirstGpuForATestThatHasTooFew) {
  ::setenv("SHARDRUN_TEST_SHARE_GPUS", "1", /*overwrite=*/1);
  const std::vector<Slot> shared = place_workers({.nproc_per_node = 2}, {{.gpus = 1}});
  const std::vector<Slot> apart = place_workers({.nproc_per_node = 2}, {{.gpus = 2}});
  ::unsetenv("SHARDRUN_TEST_SHARE_GPUS");
  EXPECT_EQ(std::tuple(shared.at(0).gpu, shared.at(1).gpu, shared.at(1).local_rank), std::tuple(0, 0, 1));
  EXPECT_EQ(apart.at(1).gpu, 1);
}

Node task_on(const std::string& host, const std::vector<std::string>& gpus) {
  return {
      .host = host, .gpus = static_cast<int>(gpus.size()), .workers = 1, .is_task = true, .gpu_ids = gpus};
}

TEST(Placement, AHostsTasksMakeOneNodeAndNeverShareAGpu) {
  // Those on a see all of its GPUs, and those on b only their own.
  std::vector<Node> tasks = {task_on("a", {"a0", "a1"}), task_on("b", {"b1"}), task_on("a", {"a0", "a1"}),
                             task_on("b", {"b0"})};
  std::vector<std::tuple<int, int, int, int>> places;
  for (const Slot& slot : place_workers({}, tasks)) {
    EXPECT_EQ(slot.local_world_size, 2);
    places.emplace_back(slot.agent, slot.group_rank, slot.local_rank, slot.gpu.value_or(-1));
  }
  EXPECT_EQ(places, (decltype(places){{0, 0, 0, 0}, {2, 0, 1, 1}, {1, 1, 0, 0}, {3, 1, 1, 0}}));

  tasks.push_back(task_on("b", {"b0"}));
  EXPECT_THAT([&] { place_workers({}, tasks); },
              ThrowsMessage<InputError>(HasSubstr("b has more workers than GPUs")));
}

TEST(Placement, AgentsDivideTheCoresThatTheyShare) {
  const auto threads = [](const std::vector<int>& cpus, const std::string& kernel) {
    const Node first{.cores = 6, .cpus = {0, 1, 2, 3, 4, 5}, .kernel_id = "one"};
    const Node second{.cores = 6, .workers = 2, .cpus = cpus, .kernel_id = kernel};
    const std::vector<Slot> slots = place_workers({}, {first, second});
    return std::pair(slots.front().threads, slots.back().threads);
  };
  EXPECT_EQ(threads({0, 1, 2, 3, 4, 5}, "one"), std::pair(2, 2));
  EXPECT_EQ(threads({6, 7, 8, 9, 10, 11}, "one"), std::pair(6, 3));
  EXPECT_EQ(threads({0, 1, 2, 3, 4, 5}, "another"), std::pair(6, 3));
}

TEST(Placement, AnAgentBesideTheCoordinatorTakesTheAddressThatOthersCalled) {
  const Node neighbour{.address = "127.0.0.1", .coordinator_address = "127.0.1.1"};
  const Node outsider{.address = "10.0.0.2", .coordinator_address = "10.0.0.1"};
  EXPECT_THAT(advertised_addresses({{}, neighbour}), ElementsAre("127.0.0.1", "127.0.0.1"));
  EXPECT_THAT(advertised_addresses({{}, neighbour, outsider}),
              ElementsAre("10.0.0.1", "10.0.0.1", "10.0.0.2"));
  EXPECT_THAT(advertised_addresses({{.address = "10.9.0.1"}, outsider}), ElementsAre("10.9.0.1", "10.0.0.2"));
}

TEST(Leases, EndOnceAndOnlyAfterTheirLength) {
  Leases leases(10s);
  leases.grant(1, 0s);
  leases.grant(2, 0s);
  EXPECT_TRUE(leases.renew(1, 4s));
  leases.revoke(2);
  EXPECT_FALSE(leases.renew(2, 4s));
  EXPECT_THAT(leases.expire(9s), IsEmpty()) << "a revoked lease still has to run out";
  EXPECT_THAT(leases.expire(10s), ElementsAre(2));
  EXPECT_THAT(leases.expire(14s), ElementsAre(1));
  EXPECT_FALSE(leases.renew(1, 14s));
}

TEST(LeaseKeeper, NeedsAFirstRenewal) {
  EXPECT_THROW(LeaseKeeper(1s, [](Seconds) { return false; }, [] {}), Error);
}

TEST(LeaseKeeperDeathTest, TheKernelKillsAnAgentThatCannotAct) {
  const auto freeze = [] {
    const LeaseKeeper keeper(
        100ms, [first = true](Seconds) mutable { return std::exchange(first, false); }, [] {});
    std::raise(SIGSTOP);
  };
  EXPECT_EXIT(freeze(), testing::KilledBySignal(SIGKILL), "");
}

auto finds(const std::string& words) {
  return ElementsAre(Field(&protocol::Finding::problem, HasSubstr(words)));
}

TEST(Checks, APeerMustAnswerWithItsOwnBadge) {
  const Beacon beacon("127.0.0.1", "badge");
  const ReservedPort closed("127.0.0.1");
  const auto check = [](int port, const std::string& badge) {
    return run_checks("a", {{3, "b", "127.0.0.1", port, badge}}, {}, 2min);
  };
  EXPECT_THAT(check(beacon.port(), "badge"), IsEmpty());
  EXPECT_THAT(check(beacon.port(), "another"), finds("something else answers"));
  EXPECT_THAT(check(closed.port(), "badge"), finds("a cannot reach b at 127.0.0.1"));
  EXPECT_EQ(check(closed.port(), "badge").at(0).peer, 3);
}

TEST(Checks, AFolderOfTheSameNameIsNotTheOutputFolder) {
  const test::TempFolder out;
  protocol::Sights sights{.inputs = {out.write("logs/data", "")},
                          .output_dir = out.path(),
                          .marker = out.write("marker", "ours"),
                          .mark = "ours"};
  EXPECT_THAT(run_checks("a", {}, sights, 2min), IsEmpty());
  sights.mark = "theirs";
  EXPECT_THAT(run_checks("a", {}, sights, 0ms), finds("output_dir, " + out.path().string()));
  sights.inputs.push_back(out.path() / "missing.csv");
  EXPECT_THAT(run_checks("a", {}, sights, 2min), finds("missing.csv: No such file"));
}

TEST(Checks, OutliveAFileSystemThatHangs) {
  const test::TempFolder out;
  // Opening it blocks, since nobody writes.
  const std::filesystem::path marker = out.path() / "marker";
  ASSERT_EQ(::mkfifo(marker.c_str(), 0600), 0);
  EXPECT_THAT(run_checks("a", {}, {.output_dir = out.path(), .marker = marker}, 0ms),
              finds("a gets no answer from the file system"));
}

}  // namespace
}  // namespace shardrun::launcher
