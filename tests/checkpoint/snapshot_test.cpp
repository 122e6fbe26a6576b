#include "runtime/checkpoint/snapshot.h"

#include <algorithm>
#include <future>
#include <numeric>
#include <thread>

#include <gmock/gmock.h>

#include "runtime/base/error.h"
#include "tests/support/temp_folder.h"

namespace shardrun::checkpoint {
namespace {

constexpr std::int64_t kBlockNumel = 8;
constexpr std::int64_t kBlockBytes = kBlockNumel * sizeof(float);

class SnapshotTest : public testing::Test {
 protected:
  SnapshotTest() {
    std::iota(original_.begin(), original_.end(), 1);
    live_ = original_;
  }

  Snapshot take() {
    return {{{"a", "master", 0, 3}, {"b", "master", 3, 0}, {"c", "master", 3, 97}},
            [this](const StateRange& range, std::span<float> out) {
              std::copy_n(live_.begin() + range.begin, range.numel, out.begin());
            },
            kBlockNumel};
  }

  void write_all(Snapshot& snapshot) {
    for (auto block = snapshot.next(); !block.empty(); block = snapshot.next()) {
      written_.insert(written_.end(), block.begin(), block.end());
    }
    snapshot.close();
  }

  std::vector<float> original_ = std::vector<float>(100);
  std::vector<float> live_;
  std::vector<float> written_;
};

TEST_F(SnapshotTest, CopiesNothingWhenTheWriterIsDone) {
  Snapshot snapshot = take();
  write_all(snapshot);
  EXPECT_EQ(snapshot.release([] { return INT64_MAX; }), 0);
  EXPECT_EQ(written_, original_);
}

TEST_F(SnapshotTest, CopiesWhatIsUnwrittenWithoutWaitingForTheWriter) {
  Snapshot snapshot = take();
  const std::span first = snapshot.next();
  written_.assign(first.begin(), first.end());
  EXPECT_EQ(snapshot.release([] { return INT64_MAX; }), 400 - kBlockBytes);
  std::ranges::fill(live_, -1);
  write_all(snapshot);
  EXPECT_EQ(written_, original_);
}

TEST_F(SnapshotTest, KeepsToAnyBudgetInAnyInterleaving) {
  for (std::int64_t trial = 0; trial < 300; ++trial) {
    const std::int64_t budget = trial % 15 * kBlockBytes;
    live_ = original_;
    written_.clear();
    Snapshot snapshot = take();
    std::thread writer([&] { write_all(snapshot); });
    EXPECT_LE(snapshot.release([&] { return budget; }), budget);
    std::ranges::fill(live_, -1);
    writer.join();
    ASSERT_EQ(written_, original_);
  }
}

TEST_F(SnapshotTest, AWriterThatGivesUpLetsTrainingGoOn) {
  Snapshot snapshot = take();
  std::promise<void> releasing;
  const std::jthread writer([&] {
    releasing.get_future().wait();
    snapshot.close();
  });
  EXPECT_EQ(snapshot.release([&] {
    releasing.set_value();
    return 0;
  }),
            0);
}

TEST(Snapshot, AFailedCopyFailsTheWriter) {
  Snapshot snapshot(
      {{"a", "master", 0, 3}}, [](const StateRange&, std::span<float>) { throw Error("unreadable"); }, 8);
  EXPECT_THROW(snapshot.release([] { return INT64_MAX; }), Error);
  EXPECT_THROW(snapshot.next(), Error);
}

}  // namespace
}  // namespace shardrun::checkpoint
