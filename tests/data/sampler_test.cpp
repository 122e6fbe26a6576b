#include "runtime/data/sampler.h"

#include <algorithm>
#include <map>

#include <gmock/gmock.h>

#include "runtime/base/error.h"

namespace shardrun::data {
namespace {

using Order = std::vector<std::int64_t>;

Order epoch_of(Sampler& sampler, std::int64_t epoch) {
  Order order;
  for (std::int64_t step = 1; step <= sampler.steps_per_epoch(); ++step) {
    const Order rows = sampler.rows_of(epoch * sampler.steps_per_epoch() + step);
    order.insert(order.end(), rows.begin(), rows.end());
  }
  return order;
}

TEST(Sampler, InSequenceEndsEachEpochWithAShortStep) {
  Sampler sampler({.rows = 5, .global_batch = 2, .shuffle = false});
  EXPECT_EQ(sampler.rows_of(2), (Order{2, 3}));
  EXPECT_EQ(sampler.rows_of(3), (Order{4}));
  EXPECT_EQ(sampler.rows_of(4), (Order{0, 1}));
}

TEST(Sampler, DropLastLeavesOutTheShortStep) {
  Sampler sampler({.rows = 5, .global_batch = 2, .shuffle = false, .drop_last = true});
  EXPECT_EQ(epoch_of(sampler, 1), (Order{0, 1, 2, 3}));
  EXPECT_THROW(Sampler({.rows = 5, .global_batch = 6, .drop_last = true}), InputError);
}

TEST(Sampler, TheOrderDependsOnTheSeedAndEpochAlone) {
  Sampler sampler({.rows = 50, .global_batch = 7, .seed = 1});
  const Order first = epoch_of(sampler, 0);
  const Order third = epoch_of(sampler, 2);
  Sampler resumed({.rows = 50, .global_batch = 3, .seed = 1});
  Sampler other({.rows = 50, .global_batch = 7, .seed = 2});
  EXPECT_EQ(epoch_of(resumed, 2), third);
  EXPECT_EQ(epoch_of(resumed, 0), first);
  EXPECT_NE(third, first);
  EXPECT_NE(epoch_of(other, 0), first);
}

// Checkpoints hold no sampler state, so a change here would make resumed jobs repeat and skip rows.
TEST(Sampler, TheOrderNeverChanges) {
  Sampler sampler({.rows = 8, .global_batch = 8, .seed = 42});
  EXPECT_EQ(sampler.rows_of(1), (Order{7, 3, 0, 6, 4, 1, 5, 2}));
}

TEST(Sampler, EveryPermutationIsEquallyLikely) {
  Sampler sampler({.rows = 3, .global_batch = 3});
  std::map<Order, int> counts;
  for (std::int64_t step = 1; step <= 6000; ++step) ++counts[sampler.rows_of(step)];
  EXPECT_EQ(counts.size(), 6);
  for (const auto& [order, count] : counts) {
    EXPECT_TRUE(std::ranges::is_permutation(order, Order{0, 1, 2}));
    EXPECT_NEAR(count, 1000, 120);  // Four standard deviations.
  }
}

}  // namespace
}  // namespace shardrun::data
