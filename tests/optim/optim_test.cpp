#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "runtime/config/resolve.h"
#include "runtime/optim/loss_scaler.h"
#include "runtime/optim/schedule.h"

namespace shardrun::optim {
namespace {

using config::OptimizerConfig;
using config::Precision;
using testing::DoubleNear;
using testing::ElementsAre;
using testing::Pointwise;
using Values = std::vector<double>;

/// Over a job of nine steps at a rate of 1, and two steps beyond its end.
void expect_course(std::vector<std::string> flags, const Values& expected,
                   double OptimizerConfig::* setting = &OptimizerConfig::learning_rate) {
  SCOPED_TRACE(testing::PrintToString(flags));
  flags.insert(flags.end(), {"--model_name_or_path=gpt2", "--train_file=/dev/null", "--learning_rate=1"});
  const config::Job job = config::resolve(config::read_job(flags), {.total_steps = 9});
  Values found(expected.size());
  for (std::size_t step = 0; step < found.size(); ++step) {
    found[step] = scheduled(job.engine.optimizer, job.schedule, step).*setting;
  }
  EXPECT_THAT(found, Pointwise(DoubleNear(1e-7), expected));
}

std::vector<std::string> trainer(const std::string& type, const std::string& kwargs = "{}") {
  return {"--lr_scheduler_type", type, "--lr_scheduler_kwargs", kwargs, "--warmup_steps=3"};
}

std::vector<std::string> deepspeed(const std::string& type, const std::string& params) {
  return {"--deepspeed", "{scheduler: {type: '" + type + "', params: {" + params + "}}}"};
}

// The expected values are the output of transformers 5.17's get_scheduler.
TEST(Schedule, FollowsTheTrainer) {
  constexpr double kThird = 1.0 / 3;
  expect_course(trainer("linear"),
                {0, kThird, 2 * kThird, 1, 0.8333333, 0.6666667, 0.5, 0.3333333, 0.1666667, 0, 0});
  expect_course(trainer("cosine"),
                {0, kThird, 2 * kThird, 1, 0.9330127, 0.75, 0.5, 0.25, 0.0669873, 0, 0.0669873});
  expect_course(trainer("constant"), Values(11, 1));
  expect_course(trainer("constant_with_warmup"), {0, kThird, 2 * kThird, 1, 1, 1, 1, 1, 1, 1, 1});
  expect_course(trainer("cosine_with_restarts", "{num_cycles: 2}"),
                {0, kThird, 2 * kThird, 1, 0.75, 0.25, 1, 0.75, 0.25, 0, 0});
  expect_course(trainer("cosine_with_min_lr", "{min_lr: 0.1}"),
                {0, kThird, 2 * kThird, 1, 0.9397114, 0.775, 0.55, 0.325, 0.1602886, 0.1, 0.1602886});
  expect_course(trainer("polynomial", "{lr_end: 0.1, power: 2}"),
                {0, kThird, 2 * kThird, 1, 0.725, 0.5, 0.325, 0.2, 0.125, 0.1, 0.1});
  expect_course(trainer("inverse_sqrt"), {0, kThird, 2 * kThird, 1, 0.8660254, 0.7745967, 0.7071068,
                                          0.6546537, 0.6123724, 0.5773503, 0.5477226});
}

TEST(Schedule, AFractionOfWarmUpIsRoundedUp) {
  for (const char* flag : {"--warmup_steps=0.25", "--warmup_ratio=0.25"}) {
    expect_course({flag}, {0, 1.0 / 3, 2.0 / 3, 1});
  }
  expect_course({}, {1, 8.0 / 9});
}

// The expected values are the output of DeepSpeed 0.19.6's schedulers.
TEST(Schedule, FollowsDeepSpeed) {
  expect_course(deepspeed("WarmupLR", "warmup_min_lr: 0.1, warmup_num_steps: 5"),
                {0.1, 0.1, 0.4876089, 0.7143456, 0.8752178, 1, 1, 1, 1, 1, 1});
  expect_course(deepspeed("WarmupDecayLR",
                          "warmup_max_lr: 1, warmup_num_steps: 4, total_num_steps: 8, warmup_type: 'linear'"),
                {0, 0, 0.25, 0.5, 0.75, 1, 0.75, 0.5, 0.25, 0, 0});
  expect_course(
      deepspeed("WarmupCosineLR",
                "warmup_min_ratio: 0.2, warmup_num_steps: 3, total_num_steps: 8, cos_min_ratio: 0.1"),
      {0, 0.2, 0.7047438, 1, 0.9140576, 0.6890576, 0.4109424, 0.1859424, 0.1, 0.1, 0.1});
  const std::string range = "lr_range_test_min_lr: 0.1, lr_range_test_step_size: 4, ";
  expect_course(deepspeed("LRRangeTest", range + "lr_range_test_step_rate: 2"),
                {0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6});
  expect_course(deepspeed("LRRangeTest", range + "lr_range_test_staircase: true"),
                {0.1, 0.1, 0.1, 0.1, 0.2, 0.2, 0.2, 0.2, 0.3, 0.3, 0.3});
}

TEST(Schedule, OneCycleFollowsDeepSpeedInRateAndBetas) {
  const std::string rates = "cycle_min_lr: 0.1, cycle_max_lr: 1, ";
  const auto smooth = deepspeed("OneCycle", rates +
                                                "cycle_first_step_size: 3, cycle_second_step_size: 4, "
                                                "decay_step_size: 2, decay_lr_rate: 1, decay_mom_rate: 0.02");
  expect_course(smooth, {0.1, 0.4, 0.7, 1, 0.775, 0.55, 0.325, 0.1, 0.06666667, 0.05, 0.04});
  expect_course(smooth, {0.8, 0.8666667, 0.8333333, 0.8, 0.825, 0.85, 0.875, 0.9, 0.909, 0.918, 0.927},
                &OptimizerConfig::beta1);
  expect_course(smooth, Values(11, 0.99), &OptimizerConfig::beta2);
  const auto stairs = deepspeed(
      "OneCycle", rates + "cycle_first_step_size: 5, cycle_first_stair_count: 2, cycle_momentum: false");
  expect_course(stairs, {0.1, 0.1, 0.1, 0.55, 0.55, 1, 0.55, 0.55, 0.1, 0.1, 0.1});
  expect_course(stairs, Values(11, 0.9), &OptimizerConfig::beta1);
}

TEST(Schedule, NoWarmUpInADeepSpeedFileCountsAsTwoSteps) {
  expect_course(deepspeed("WarmupLR", "warmup_num_steps: 0"), {0, 0, 1, 1});
}

/// The scale that each step uses; 'x' is an overflow.
Values scales(LossScaler& scaler, std::string_view steps) {
  Values used;
  for (const char step : steps) {
    used.push_back(scaler.scale());
    EXPECT_TRUE(scaler.update(step == 'x'));
  }
  return used;
}

Values scales(const config::LossScaleConfig& config, std::string_view steps,
              Precision precision = Precision::kFp16) {
  LossScaler scaler(config, precision);
  return scales(scaler, steps);
}

TEST(LossScaler, FollowsDeepSpeed) {
  EXPECT_THAT(scales({.initial_scale_power = 4, .window = 2}, ".....xxx"),
              ElementsAre(16, 16, 16, 32, 32, 64, 64, 32));
  EXPECT_THAT(scales({.initial_scale_power = 4, .window = 2, .hysteresis = 1}, "xxx....xx"),
              ElementsAre(16, 8, 4, 2, 2, 2, 4, 4, 2));
  EXPECT_THAT(scales({.initial_scale_power = 4, .window = 3}, "xxx....xx"),
              ElementsAre(16, 16, 8, 4, 4, 4, 4, 8, 8));
}

TEST(LossScaler, ConsecutiveHysteresisForgivesLoneOverflows) {
  EXPECT_THAT(scales({.initial_scale_power = 4, .consecutive_hysteresis = true}, "x.x.xx."),
              ElementsAre(16, 16, 16, 16, 16, 16, 8));
  EXPECT_THAT(scales({.initial_scale_power = 4}, "x.x.xx."), ElementsAre(16, 16, 16, 8, 8, 4, 2));
}

TEST(LossScaler, ReportsAnOverflowAtItsFloor) {
  LossScaler scaler({.initial_scale_power = 3, .hysteresis = 1, .min_scale = 3}, Precision::kFp16);
  EXPECT_THAT(scales(scaler, "xx."), ElementsAre(8, 4, 3));
  EXPECT_FALSE(scaler.update(true));
}

TEST(LossScaler, IsConstantWhenFixedOrOutsideFp16) {
  EXPECT_EQ(scales({.fixed_scale = 128, .window = 1}, "...xxx"), Values(6, 128));
  EXPECT_EQ(scales({.fixed_scale = 128, .window = 1}, "...xxx", Precision::kBf16), Values(6, 1));
}

TEST(LossScaler, StaysWithinFp32) { EXPECT_EQ(scales({.window = 1}, std::string(200, '.')).back(), 0x1p126); }

TEST(LossScaler, ContinuesFromItsOwnStateOnly) {
  const config::LossScaleConfig config{.initial_scale_power = 4, .window = 2};
  LossScaler first(config, Precision::kFp16);
  scales(first, "xx..");
  LossScaler second(config, Precision::kFp16);
  second.restore(LossScaler(config, Precision::kBf16).state());
  EXPECT_EQ(second.scale(), 16);
  second.restore(first.state());
  EXPECT_EQ(scales(second, "x....x"), scales(first, "x....x"));
}

}  // namespace
}  // namespace shardrun::optim
