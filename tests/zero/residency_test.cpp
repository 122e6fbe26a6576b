#include "runtime/zero/weights/residency.h"

#include <algorithm>
#include <random>

#include <gmock/gmock.h>

namespace shardrun::zero {
namespace {

constexpr std::int64_t kUnit = 128;

/// Plays passes against a Residency, and counts what it does.
class Player {
 public:
  Player(std::int64_t live_units, std::int64_t prefetch_units)
      : layout_(std::vector<std::int64_t>(12, kUnit), {.stage = 3, .max_unit_numel = 0}, 1, /*on_gpu=*/false),
        residency_(layout_, {live_units * kUnit, prefetch_units * kUnit}) {}

  void pass(const std::vector<int>& order) {
    gathers = stalls = 0;
    for (const int unit : order) {
      if (!resident_.contains(unit)) ++stalls;
      if (!residency_.claimed(unit)) carry_out(residency_.claim(unit));
      ASSERT_TRUE(resident_.contains(unit));
    }
    carry_out(residency_.end_pass());
  }

  void update() {
    carry_out(residency_.release_all());
    EXPECT_TRUE(resident_.empty());
  }

  int gathers = 0;
  /// Uses of a unit that had not been gathered ahead.
  int stalls = 0;
  std::int64_t most_resident = 0;

 private:
  void carry_out(const Residency::Moves& moves) {
    for (const int unit : moves.release) ASSERT_EQ(resident_.erase(unit), 1U);
    for (const int unit : moves.gather) ASSERT_TRUE(resident_.insert(unit).second);
    gathers += static_cast<int>(moves.gather.size());
    most_resident = std::max(most_resident, std::ssize(resident_));
  }

  Layout layout_;
  Residency residency_;
  std::set<int> resident_;
};

const std::vector<int> kThereAndBack{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0};

TEST(Residency, EvenTheFirstPassGathersAheadWithinTheBudget) {
  Player player(4, 1);
  player.pass(kThereAndBack);
  EXPECT_EQ(player.stalls, 1);
  EXPECT_EQ(player.most_resident, 4);
  EXPECT_EQ(player.gathers, 12 + 8);
}

TEST(Residency, LearnsAnyOrderInOnePass) {
  const std::vector<int> order{7, 2, 11, 0, 5, 9, 1, 7, 3, 2, 10, 0};
  Player player(3, 1);
  player.pass(order);
  player.update();
  player.pass(order);
  EXPECT_EQ(player.stalls, 1);
}

TEST(Residency, WithoutPrefetchEveryGatherStalls) {
  Player player(4, 0);
  player.pass(kThereAndBack);
  EXPECT_EQ(player.stalls, player.gathers);
}

TEST(Residency, ALargeBudgetGathersOncePerStep) {
  Player player(100, 1);
  player.pass(kThereAndBack);
  EXPECT_EQ(player.gathers, 12);
  player.pass(kThereAndBack);
  EXPECT_EQ(player.gathers, 0);
}

TEST(Residency, WrongGuessesNeverBreakTheBudget) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure has to repeat.
  for (const std::int64_t budget : {0, 1, 3, 7}) {
    Player player(budget, 2);
    for (int pass = 0; pass < 200; ++pass) {
      std::vector<int> order(random() % 30);
      for (int& unit : order) unit = static_cast<int>(random() % 12);
      player.pass(order);
      if (pass % 3 == 0) player.update();
    }
    EXPECT_EQ(player.most_resident, std::max<std::int64_t>(budget, 2));
  }
}

}  // namespace
}  // namespace shardrun::zero
