#include <cstdlib>

#include <gmock/gmock.h>

#include "launcher/agent/inventory.h"
#include "launcher/agent/oom_watch.h"
#include "runtime/base/error.h"
#include "tests/support/temp_folder.h"

namespace shardrun::launcher {
namespace {

using config::DeviceChoice;
using testing::HasSubstr;
using testing::ThrowsMessage;

GpuCount count_with(const char* behaviour, std::chrono::milliseconds patience = std::chrono::minutes(2)) {
  ::setenv("FAKE_DRIVER", behaviour, 1);
  return count_gpus(FAKE_DRIVER_PATH, patience);
}

TEST(Inventory, TakesTheDriversCount) {
  EXPECT_EQ(count_with("3").gpus, 3);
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
}

TEST(Inventory, ReadsAContainersCpuQuota) {
  const test::TempFolder root;
  EXPECT_EQ(cpu_quota(root.path()), std::nullopt);
  root.write("cpu/cpu.cfs_period_us", "100000\n");
  root.write("cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(cpu_quota(root.path()), std::nullopt);
  root.write("cpu/cpu.cfs_quota_us", "400000\n");
  EXPECT_EQ(cpu_quota(root.path()), 4);

  const test::TempFolder unified;
  unified.write("cpu.max", "max 100000\n");
  EXPECT_EQ(cpu_quota(unified.path()), std::nullopt);
  unified.write("cpu.max", "150000 100000\n");
  EXPECT_EQ(cpu_quota(unified.path()), 2);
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
  EXPECT_EQ(std::tuple(slots[3].node, slots[3].gpu, slots[3].threads), std::tuple(0, 3, 3));
  EXPECT_EQ(std::tuple(slots[4].node, slots[4].gpu, slots[4].threads), std::tuple(1, 0, 1));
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
}

}  // namespace
}  // namespace shardrun::launcher
