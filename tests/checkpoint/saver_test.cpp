#include <atomic>
#include <csignal>
#include <latch>

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/checkpoint/fake_run.h"
#include "tests/support/temp_folder.h"

namespace shardrun::checkpoint::fake {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::AnyOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

void die(const fs::path& /*path*/) { std::raise(SIGKILL); }

/// Returns the child's wait status; its exit code is what `work` returns.
int in_child(const std::function<int()>& work) {
  const pid_t child = ::fork();
  if (child == 0) ::_exit(work());
  int status = 0;
  ::waitpid(child, &status, 0);
  return status;
}

/// Every folder under a checkpoint's name is whole, the newest is continued, and saving goes on.
std::int64_t expect_recovery(const fs::path& out) {
  for (const Entry& entry : OutputFolder(out).entries()) {
    EXPECT_NO_THROW(Reader(entry.path).verify(0, 1, ignore_progress)) << entry.path;
  }
  const Begun begun = begin(out, 3);
  EXPECT_EQ(begun.notes, "");
  save(out, 3, {begun.step + 10}, /*keep=*/1);
  EXPECT_THAT(names_in(out), ElementsAre(fmt::format("checkpoint-{}", begun.step + 10)));
  return begun.step;
}

TEST(Saver, AKillAtAnyChangeOnDiskCostsNoCheckpoint) {
  std::vector<std::int64_t> continued;
  for (int point = 0, status = -1; status != 0; ++point) {
    const test::TempFolder out;
    save(out.path(), 2, {10});
    status = in_child([&] {
      std::atomic<int> changes = 0;
      try_to_save(OutputFolder(out.path(), faulty_disk(point, changes, die)), 2, {20}, /*keep=*/1);
      return 0;
    });
    ASSERT_THAT(status, AnyOf(0, SIGKILL));
    continued.push_back(expect_recovery(out.path()));
  }
  EXPECT_GT(continued.size(), 30);
  EXPECT_EQ(continued.front(), 10);
  EXPECT_EQ(continued.back(), 20);
  EXPECT_TRUE(std::ranges::is_sorted(continued));
}

TEST(Saver, AFullDiskAtAnyChangeIsNamedAndCostsNoCheckpoint) {
  for (int point = 0;; ++point) {
    const test::TempFolder out;
    save(out.path(), 2, {10});
    std::atomic<int> changes = 0;
    const auto errors = try_to_save(OutputFolder(out.path(), faulty_disk(point, changes, run_out_of_space)),
                                    2, {20}, /*keep=*/1);
    if (!fs::exists(out.path() / "checkpoint-20")) {
      EXPECT_THAT(errors, testing::UnorderedElementsAre(StartsWith("error: "), StartsWith("peer: rank")));
      EXPECT_THAT(errors, Each(AllOf(HasSubstr("checkpoint-20 was not saved"), HasSubstr("No space left"))));
      EXPECT_THAT(names_in(out.path()), ElementsAre("checkpoint-10"));
    }
    EXPECT_THAT(expect_recovery(out.path()), AnyOf(10, 20));
    if (changes <= point) break;
  }
}

TEST(Saver, AWriteThatTheKernelCutsShortIsAnError) {
  const test::TempFolder out;
  save(out.path(), 1, {10});
  const rlim_t limit = fs::file_size(out.path() / "checkpoint-10" / shard_name(0, 1)) - 1;
  EXPECT_EQ(0, in_child([&] {
              std::signal(SIGXFSZ, SIG_IGN);
              const rlimit size{limit, limit};
              ::setrlimit(RLIMIT_FSIZE, &size);
              return try_to_save(OutputFolder(out.path()), 1, {20}, /*keep=*/1)[0].ends_with(
                         "safetensors: File too large")
                         ? 0
                         : 1;
            }));
  EXPECT_EQ(expect_recovery(out.path()), 10);
}

TEST(Saver, TrainingGoesOnWhileTheDiskIsStuck) {
  const test::TempFolder out;
  std::latch trained(2);
  const OutputFolder folder(out.path(), Disk([&](std::string_view, const fs::path&) { trained.wait(); }));
  std::vector<std::string> events;
  EXPECT_THAT(on_ranks(2,
                       [&](Group& group) {
                         const auto record = [&](std::string_view event) {
                           events.push_back(fmt::format("{} {}", event, fs::exists(folder.checkpoint(10))));
                         };
                         Saver saver(folder, group,
                                     {.block_numel = 4,
                                      .spare_bytes = [] { return INT64_MAX; },
                                      .before_publish = [&] { record("flush"); },
                                      .published = [&](std::int64_t /*step*/) { record("report"); }});
                         std::atomic<std::int64_t> step = 10;
                         saver.save(manifest_at(step), owned_by(group.rank(), 2),
                                    [&](const StateRange& range, std::span<float> values) {
                                      state_at(step)(range, values);
                                    });
                         saver.release();
                         ++step;
                         trained.count_down();
                         saver.wait();
                       }),
              all_succeed());
  EXPECT_THAT(events, ElementsAre("flush false", "report true"));
  EXPECT_EQ(begin(out.path()).step, 10);
}

TEST(Saver, AFailureSurfacesBeforeTheNextStep) {
  const test::TempFolder out;
  EXPECT_THAT(on_ranks(1,
                       [&](Group& group) {
                         Saver saver(OutputFolder(out.write("file", "")), group, {});
                         saver.save(manifest_at(10), owned_by(0, 1), state_at(10));
                         saver.release();
                       }),
              ElementsAre(HasSubstr("cannot create")));
}

TEST(Saver, IsDestroyedWithoutWaitingForALostRank) {
  const test::TempFolder out;
  EXPECT_THAT(on_ranks(2,
                       [&](Group& group) {
                         if (group.rank() == 1) return;
                         Saver saver(OutputFolder(out.path()), group, {});
                         saver.save(manifest_at(10), owned_by(0, 2), state_at(10));
                         saver.release();
                       }),
              all_succeed());
  EXPECT_EQ(expect_recovery(out.path()), 0);
}

TEST(Saver, PublishesNothingThatLacksPartOfTheState) {
  const test::TempFolder out;
  const auto save_with = [&](const std::function<fs::path(int)>& folder_of, int parts) {
    return on_ranks(2, [&](Group& group) {
      Saver saver(OutputFolder(folder_of(group.rank())), group, {});
      saver.save(manifest_at(10), owned_by(group.rank(), parts), state_at(10));
      saver.wait();
    });
  };
  EXPECT_THAT(save_with([&](int /*rank*/) { return out.path() / "0"; }, 3),
              Each(HasSubstr("lack element 23 of embedding.weight's master")));
  EXPECT_THAT(save_with([&](int rank) { return out.path() / std::to_string(rank); }, 2),
              Each(HasSubstr("a file system that all hosts share")));
  EXPECT_THAT(names_in(out.path() / "0"), ElementsAre());
}

TEST(Saver, PrunesOnlyForACheckpointThatIsConfirmed) {
  const test::TempFolder out;
  save(out.path(), 2, {10});
  const auto save_one = [&](std::int64_t step, bool confirmed) {
    return on_ranks(2, [&](Group& group) {
      Saver saver(OutputFolder(out.path()), group, {.keep = 1, .needs_confirmation = true});
      saver.save(manifest_at(step), owned_by(group.rank(), 2), state_at(step));
      if (confirmed) saver.confirm();
      saver.wait();
    });
  };
  ASSERT_THAT(save_one(20, false), all_succeed());
  EXPECT_THAT(names_in(out.path()), ElementsAre("checkpoint-10", "checkpoint-20"));
  ASSERT_THAT(save_one(30, true), all_succeed());
  EXPECT_THAT(names_in(out.path()), ElementsAre("checkpoint-30"));
}

TEST(Saver, PruningKeepsWhatSomebodyAddedToACheckpoint) {
  const test::TempFolder out;
  save(out.path(), 2, {10});
  out.write("checkpoint-10/notes.txt", "mine");
  out.write("checkpoint-10/exported/config.json", "{}");
  save(out.path(), 2, {20}, /*keep=*/1);
  EXPECT_THAT(names_in(out.path()), ElementsAre("checkpoint-20", "kept-from-checkpoint-10"));
  EXPECT_THAT(names_in(out.path() / "kept-from-checkpoint-10"), ElementsAre("exported", "notes.txt"));
}

TEST(Saver, AKillWhileOldMomentsAreDroppedLeavesWholeCheckpoints) {
  const auto save_both = [](const OutputFolder& folder) {
    on_ranks(2, [&](Group& group) {
      Saver saver(folder, group, {.drops_old_moments = true, .block_numel = 7});
      for (const std::int64_t step : {10, 20})
        saver.save(manifest_at(step), owned_by(group.rank(), 2), state_at(step));
      saver.wait();
    });
  };
  for (int point = 0, status = -1; status != 0; ++point) {
    const test::TempFolder out;
    status = in_child([&] {
      std::atomic<int> changes = 0;
      save_both(OutputFolder(out.path(), faulty_disk(point, changes, die)));
      return 0;
    });
    for (const Entry& entry : OutputFolder(out.path()).entries()) {
      const Reader reader(entry.path);
      reader.verify(0, 1, ignore_progress);
      std::vector<StateRange> ranges = owned_by(0, 1);
      const bool dropped = reader.manifest().moments_dropped;
      std::erase_if(ranges, [&](const StateRange& range) { return dropped && range.slot != kMasterSlot; });
      expect_state(reader, ranges);
      if (status == 0) EXPECT_EQ(dropped, entry.step == 10);
    }
    if (status != 0) continue;
    EXPECT_THAT(names_in(out.path() / "checkpoint-10"),
                ElementsAre(kManifestFile, shard_name(0, 2), shard_name(1, 2)));
  }
}

}  // namespace
}  // namespace shardrun::checkpoint::fake
