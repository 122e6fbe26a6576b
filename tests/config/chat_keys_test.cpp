#include "tests/config/fixture.h"

namespace shardrun::config {
namespace {

using ChatKeys = JobFixture;

TEST_F(ChatKeys, TheyImplyACausalModelUnlessTheyAreOff) {
  EXPECT_EQ(job("--assistant_only_loss").task, Task::kCausalLm);
  EXPECT_EQ(job("--packing").task, Task::kCausalLm);
  EXPECT_EQ(job("--packing false --max_length 8").task, std::nullopt);
  EXPECT_TRUE(refused("--packing --task masked_lm", {"--packing", "causal_lm"}));
}

TEST_F(ChatKeys, MaxLengthIsTheLengthOfARow) {
  EXPECT_EQ(job("--max_length 8").data.max_seq_length, 8);
  EXPECT_GT(job("--max_length None").data.max_seq_length, 1'000'000'000);
  EXPECT_TRUE(refused("--max_length 8 --block_size 9", {"--max_length", "--block_size"}));
}

TEST_F(ChatKeys, TextsStayWholeOnlyInAJobWithAKeyOfTrl) {
  for (const char* flags : {"--max_length 8", "--packing false", "--packing --block_size 8"})
    EXPECT_TRUE(job(flags).data.chat.whole_texts) << flags;
  for (const char* flags : {"", "--packing false --block_size 8", "--packing --line_by_line"})
    EXPECT_FALSE(job(flags).data.chat.whole_texts) << flags;
}

TEST_F(ChatKeys, WhatWouldChangeTheRowsIsRefusedByName) {
  write_job("packing_strategy: 'bfd', truncation_mode: 'keep_start', eval_packing: true, padding_free: true");
  EXPECT_TRUE(job("--packing").data.packing);
  EXPECT_TRUE(refused("--packing_strategy wrapped", {"--packing_strategy"}));
  EXPECT_TRUE(refused("--truncation_mode keep_end", {"--truncation_mode"}));
  EXPECT_TRUE(refused("--chat_template_path absent.jinja", {"absent.jinja", "no such file"}));
}

}  // namespace
}  // namespace shardrun::config
