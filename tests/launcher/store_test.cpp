#include "launcher/core/store.h"

#include <gtest/gtest.h>

namespace shardrun::launcher {
namespace {

using Code = StoreReply::Code;
using enum StoreRequest::Operation;

class StoreTest : public testing::Test {
 protected:
  StoreTest() { store_.reset(0); }

  /// The reply so far; a waiting call's arrives in `late_`.
  std::optional<StoreReply> call(const StoreRequest& request) {
    auto reply = std::make_shared<std::optional<StoreReply>>();
    store_.access(request, [this, reply](const StoreReply& answer) {
      *reply = answer;
      if (reply.use_count() == 1) late_.push_back(answer);
    });
    return *reply;
  }

  Store store_{{.key_bytes = 8, .value_bytes = 200, .total_bytes = 700, .waiters = 2}};
  std::vector<StoreReply> late_;
};

TEST_F(StoreTest, SetsAddsAndErases) {
  EXPECT_EQ(call({0, kTryGet, "a"})->value, std::nullopt);
  call({0, kSet, "a", std::string("x\0y", 3)});
  EXPECT_EQ(call({0, kGet, "a"})->value, std::string("x\0y", 3));
  EXPECT_EQ(call({0, kAdd, "a", "", 1})->code, Code::kInvalid);
  EXPECT_TRUE(call({0, kErase, "a"})->value);
  EXPECT_FALSE(call({0, kErase, "a"})->value);
  EXPECT_EQ(call({0, kAdd, "a", "", 5})->value, "5");
  EXPECT_EQ(call({0, kAdd, "a", "", -7})->value, "-2");
  EXPECT_EQ(call({0, kAdd, "a", "", INT64_MIN})->code, Code::kInvalid);
}

TEST_F(StoreTest, WaitersAreAnsweredByASetOrTheEndOfTheGeneration) {
  EXPECT_FALSE(call({0, kGet, "a"}));
  EXPECT_FALSE(call({0, kGet, "b"}));
  call({0, kAdd, "a", "", 1});
  store_.reset(1);
  ASSERT_EQ(late_.size(), 2);
  EXPECT_EQ(late_[0].value, "1");
  EXPECT_EQ(late_[1].code, Code::kWrongGeneration);
}

TEST_F(StoreTest, AGenerationNeverSeesAnothersKeys) {
  call({0, kSet, "id", "old"});
  store_.reset(1);
  EXPECT_EQ(call({0, kSet, "id", "old"})->code, Code::kWrongGeneration);
  EXPECT_EQ(call({1, kTryGet, "id"})->value, std::nullopt);
}

TEST_F(StoreTest, HasLimits) {
  const std::string large(200, 'x');
  EXPECT_EQ(call({0, kSet, "a long key", ""})->code, Code::kOverLimit);
  EXPECT_EQ(call({0, kSet, "a", large + "x"})->code, Code::kOverLimit);
  for (const char* key : {"a", "a", "b"}) EXPECT_EQ(call({0, kSet, key, large})->code, Code::kOk);
  EXPECT_EQ(call({0, kSet, "c", ""})->code, Code::kOverLimit);
  call({0, kErase, "a"});
  EXPECT_EQ(call({0, kSet, "c", large})->code, Code::kOk);
  call({0, kGet, "x"});
  call({0, kGet, "x"});
  EXPECT_EQ(call({0, kGet, "x"})->code, Code::kOverLimit);
}

}  // namespace
}  // namespace shardrun::launcher
