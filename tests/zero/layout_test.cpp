#include "runtime/zero/state/layout.h"

#include <gmock/gmock.h>

namespace shardrun::zero {
namespace {

using testing::Each;
using testing::ElementsAre;

const std::vector<std::int64_t> kNumels{1000, 1, 0, 129, 5000, 7, 7, 300};

TEST(Layout, TheRanksChunksCoverEachElementOnce) {
  for (const int world : {1, 2, 3, 7}) {
    const Layout layout(kNumels, {.max_unit_numel = 1200}, world, /*on_gpu=*/false);
    std::vector<std::vector<int>> covered;
    covered.reserve(kNumels.size());
    for (const std::int64_t numel : kNumels) covered.emplace_back(numel);
    for (int rank = 0; rank < world; ++rank) {
      std::int64_t position = 0;
      for (const Chunk& chunk : layout.chunks({rank, world}, 256)) {
        EXPECT_EQ(chunk.position, position);
        position += chunk.numel;
        for (const Piece& piece : chunk.pieces) {
          for (std::int64_t i = 0; i < piece.numel; ++i) ++covered[piece.parameter][piece.begin + i];
        }
      }
      EXPECT_EQ(position * world, layout.numel());
    }
    EXPECT_THAT(covered, Each(Each(1)));
  }
}

TEST(Layout, ParametersAndShardsAreAligned) {
  const Layout layout(kNumels, {}, 3, /*on_gpu=*/false);
  for (const Placement& placement : layout.placements()) EXPECT_EQ(placement.offset % Layout::kAlignment, 0);
  for (const Unit& unit : layout.units()) EXPECT_EQ(unit.numel % (3 * Layout::kAlignment), 0);
}

TEST(Layout, TheBucketSizeBoundsAUnitUnlessOneParameterExceedsIt) {
  const Layout layout(kNumels, {.max_unit_numel = 1200}, 1, /*on_gpu=*/false);
  ASSERT_EQ(layout.unit_count(), 4);
  EXPECT_THAT(layout.units()[0].parameters, ElementsAre(0, 1, 2));
  EXPECT_THAT(layout.units()[2].parameters, ElementsAre(4));
}

TEST(Layout, SmallParametersPersistUpToTheirLimitAtStage3Only) {
  config::ZeroConfig config{.stage = 3, .persistence_threshold = 100, .max_persistent_numel = 10};
  const Layout layout(kNumels, config, 2, /*on_gpu=*/false);
  ASSERT_EQ(layout.unit_count(), 2);
  EXPECT_TRUE(layout.units()[1].persistent);
  EXPECT_THAT(layout.units()[1].parameters, ElementsAre(1, 2, 5));
  config.stage = 2;
  EXPECT_EQ(Layout(kNumels, config, 2, /*on_gpu=*/false).unit_count(), 1);
}

}  // namespace
}  // namespace shardrun::zero
