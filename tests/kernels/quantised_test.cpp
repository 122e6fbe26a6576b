#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include <gmock/gmock.h>

#include "kernels/cpu/kernels.h"
#include "kernels/optimizers/base/registry.h"

// See Note [Moments in 8 bits].
namespace shardrun::kernels::cpu {
namespace {

/// A parameter under 8-bit AdamW with its default settings.
struct QuantisedParameter {
  explicit QuantisedParameter(std::int64_t numel, const Kernels& with = kernels())
      : loops(with), master(numel), blocks(QuantisedBlock::count(numel)) {}

  void step(const std::vector<float>& gradient) {
    const Optimizer& adam = *std::ranges::find(optimizers(), "Adam8bit", &Optimizer::name);
    const Rule rule =
        adam.rule([&](auto name) { return adam.hyperparameter(name).fallback; }, {.count = ++count});
    loops.update_quantised(
        {.numel = std::ssize(master), .rule = rule, .master = master.data(), .gradient = gradient.data()},
        {.blocks = blocks.data(), .seed = seeds()}, {0, std::ssize(master)});
  }

  void set(int which, const std::vector<float>& values) {
    loops.encode_moment(values.data(), std::ssize(values), which, blocks.data());
  }

  std::vector<float> moment(int which) const {
    std::vector<float> values(blocks.size() * QuantisedBlock::kNumel);
    loops.decode_moment(blocks.data(), std::ssize(blocks), which, values.data());
    values.resize(master.size());
    return values;
  }

  bool has_blocks_of(const QuantisedParameter& other) const {
    return std::memcmp(blocks.data(), other.blocks.data(), blocks.size() * sizeof(QuantisedBlock)) == 0;
  }

  const Kernels& loops;
  std::vector<float> master;
  std::vector<QuantisedBlock> blocks;
  std::int64_t count = 0;
  std::mt19937_64 seeds{1};  // NOLINT(bugprone-random-generator-seed)
};

/// Of either sign, and spread over `octaves` powers of two below 1.
std::vector<float> spread_values(std::size_t numel, float octaves, unsigned seed) {
  std::mt19937 engine(seed);
  std::uniform_real_distribution<float> uniform(-octaves, octaves);
  std::vector<float> values(numel);
  for (float& value : values) {
    const float exponent = uniform(engine);
    value = std::copysign(std::exp2(-std::abs(exponent)), exponent);
  }
  return values;
}

TEST(QuantisedMoments, KeepThreeBitsOfFractionOverTheirRange) {
  QuantisedParameter parameter(1003);
  const std::vector<float> first = spread_values(1003, 15, 0);
  std::vector<float> second = first;
  for (float& value : second) value *= value;
  parameter.set(0, first);
  parameter.set(1, second);
  for (const int which : {0, 1}) {
    const std::vector<float> found = parameter.moment(which);
    for (std::size_t i = 0; i < found.size(); ++i)
      ASSERT_NEAR(found[i] / (which == 0 ? first : second)[i], 1, 0x1p-4);
  }
}

TEST(QuantisedMoments, RoundNoSecondMomentToZero) {
  QuantisedParameter parameter(256);
  std::vector<float> gradient(256, 1e-20F);
  gradient[0] = 1e6F;
  gradient[1] = 0;
  parameter.step(gradient);
  const std::vector<float> second = parameter.moment(1);
  for (std::size_t i = 0; i < second.size(); ++i) EXPECT_EQ(second[i] > 0, i != 1) << i;
}

TEST(QuantisedMoments, FollowASlowAverageWithoutBias) {
  constexpr int kSteps = 700;
  const double kept = std::pow(0.999, kSteps);
  // In a step either average moves by a hundredth of a level.
  for (const float gradient : {0.0F, 1.5F}) {
    QuantisedParameter parameter(4096);
    parameter.set(1, std::vector(4096, 1.0F));
    for (int step = 0; step < kSteps; ++step) parameter.step(std::vector(4096, gradient));
    const std::vector<float> second = parameter.moment(1);
    // An element strays by about a quarter, so the mean does by 0.4%.
    EXPECT_NEAR(
        std::reduce(second.begin(), second.end(), 0.0) / 4096 / (kept + (1 - kept) * gradient * gradient), 1,
        0.015);
  }
}

TEST(QuantisedMoments, AreTheSameOnEveryInstructionSetAndAfterACheckpoint) {
  const auto trained = [](const Kernels& loops) {
    QuantisedParameter parameter(1003, loops);
    for (unsigned step = 0; step < 5; ++step) parameter.step(spread_values(1003, 70, step));
    return parameter;
  };
  const QuantisedParameter portable = trained(kPortable);
  for (const Kernels* loops : runnable()) {
    const QuantisedParameter parameter = trained(*loops);
    EXPECT_EQ(parameter.master, portable.master) << loops->instruction_set;
    EXPECT_TRUE(parameter.has_blocks_of(portable)) << loops->instruction_set;
    QuantisedParameter loaded(1003, *loops);
    for (const int which : {0, 1}) loaded.set(which, parameter.moment(which));
    EXPECT_TRUE(loaded.has_blocks_of(parameter)) << loops->instruction_set;
  }
}

}  // namespace
}  // namespace shardrun::kernels::cpu
