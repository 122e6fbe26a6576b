#include "runtime/zero/state/matrix_waves.h"

#include <algorithm>
#include <set>
#include <utility>

#include <gmock/gmock.h>

namespace shardrun::zero {
namespace {

constexpr int kRanks = 8;

/// Plans parameters that each have `stack` square matrices, and checks what holds for any plan.
std::vector<Wave> checked_waves(int parameters, int stack, std::int64_t width, int shares,
                                std::int64_t budget) {
  const Layout layout(std::vector(parameters, stack * width * width), {}, kRanks, /*on_gpu=*/false);
  std::vector<Matrix> matrices;
  matrices.reserve(static_cast<std::size_t>(parameters) * stack);
  for (int i = 0; i < parameters * stack; ++i)
    matrices.push_back({i / stack, i % stack * width * width, width, width});
  std::vector<Wave> waves = plan_waves(matrices, layout, kRanks, shares, budget);

  std::set<std::pair<int, std::int64_t>> seen;
  for (const Wave& wave : waves) {
    std::vector<std::int64_t> held(shares);
    std::int64_t longest = 0;
    for (const std::vector<Matrix>& owned : wave.owned) {
      EXPECT_LE(std::ssize(owned) * width * width, budget);
      for (const Matrix& matrix : owned) EXPECT_TRUE(seen.emplace(matrix.parameter, matrix.begin).second);
      for (int share = 0; share < shares; ++share) {
        std::int64_t message = 0;
        for (const Matrix& matrix : owned) message += matrix.piece(layout, {share, shares}).numel;
        held[share] += message;
        longest = std::max(longest, message);
      }
    }
    EXPECT_EQ(wave.longest, longest);
    EXPECT_LE(std::ranges::max(held), (shares > 1 ? 2 : kRanks) * budget);
  }
  EXPECT_EQ(seen.size(), matrices.size());
  return waves;
}

auto each_rank_owns(int count) {
  return testing::Each(testing::Field(&Wave::owned, testing::Each(testing::SizeIs(count))));
}

TEST(MatrixWaves, GiveEachRankOneLargeMatrixAtATime) {
  for (const int shares : {1, kRanks})
    EXPECT_THAT(checked_waves(24, 1, 2048, shares, 2048 * 2048), each_rank_owns(1));
}

TEST(MatrixWaves, PutSmallMatricesTogether) {
  EXPECT_THAT(checked_waves(64, 1, 16, kRanks, 1 << 20), each_rank_owns(8));
}

TEST(MatrixWaves, LeaveWholeExpertsWithTheRankThatHoldsThem) {
  const std::vector<Wave> waves = checked_waves(2, 32, 512, kRanks, 512 * 512);
  EXPECT_THAT(waves, each_rank_owns(1));
  for (const Wave& wave : waves) {
    for (int rank = 0; rank < kRanks; ++rank)
      EXPECT_EQ(wave.owned[rank].front().begin / (4 * 512 * 512), rank);
  }
}

}  // namespace
}  // namespace shardrun::zero
