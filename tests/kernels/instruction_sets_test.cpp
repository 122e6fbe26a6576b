#include <bit>
#include <cmath>
#include <cstdlib>
#include <random>
#include <stdexcept>
#include <vector>

#include <gmock/gmock.h>

#include "kernels/cpu/kernels.h"
#include "kernels/optimizers/base/registry.h"

namespace shardrun::kernels::cpu {
namespace {

std::vector<float> random_floats(std::size_t count, unsigned seed) {
  std::mt19937 engine(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(engine);
  return values;
}

/// The bits of everything that three steps write.
std::vector<std::uint32_t> after_steps(const Kernels& kernels, const Rule& rule) {
  constexpr std::int64_t kNumel = 1003;
  std::vector<float> master = random_floats(kNumel, 0);
  std::vector<float> moments(Rule::kMaxMoments * kNumel);
  std::vector<Fp16> compute(kNumel);
  for (unsigned step = 1; step <= 3; ++step) {
    const std::vector<float> gradient = random_floats(kNumel, step);
    kernels.update({.numel = kNumel,
                    .rule = rule,
                    .master = master.data(),
                    .gradient = gradient.data(),
                    .moments = {moments.data(), &moments[kNumel], &moments[2 * kNumel], &moments[3 * kNumel]},
                    .compute = compute.data(),
                    .compute_type = Type::kFp16},
                   {0, kNumel});
  }
  std::vector<std::uint32_t> bits;
  bits.reserve(master.size() + moments.size() + compute.size());
  for (const float value : master) bits.push_back(std::bit_cast<std::uint32_t>(value));
  for (const float value : moments) bits.push_back(std::bit_cast<std::uint32_t>(value));
  for (const Fp16 value : compute) bits.push_back(value.bits);
  return bits;
}

TEST(InstructionSets, AllTakeTheSameOptimizerStepsBitForBit) {
  for (const Rule& rule : sample_rules()) {
    for (const Kernels* kernels : runnable()) {
      EXPECT_EQ(after_steps(*kernels, rule), after_steps(kPortable, rule)) << kernels->instruction_set;
    }
  }
}

TEST(InstructionSets, ExponentialHasSinglePrecision) {
  // With a zero normalizer, the gradient of any logit but the label's is its exponential.
  std::vector<float> exponents(20000);
  for (std::size_t i = 0; i < exponents.size(); ++i) exponents[i] = -87.0F * i / exponents.size();
  for (const Kernels* kernels : runnable()) {
    std::vector<float> powers = exponents;
    const std::int64_t label = 0;
    Normalizer zero{};
    kernels->cross_entropy_backward({.rows = 1,
                                     .classes = std::ssize(powers),
                                     .logits = powers.data(),
                                     .labels = &label,
                                     .ignored_label = -1,
                                     .normalizers = &zero},
                                    {0, 1}, 1);
    for (std::size_t i = 1; i < powers.size(); ++i) {
      ASSERT_NEAR(powers[i] / std::exp(static_cast<double>(exponents[i])), 1, 0x1p-23)
          << kernels->instruction_set << " at " << exponents[i];
    }
  }
}

TEST(InstructionSets, TheEnvironmentChoosesOneThatTheProcessorRuns) {
  ::setenv("SHARDRUN_CPU_ISA", "mmx", 1);
  EXPECT_THAT(kernels,
              testing::ThrowsMessage<std::invalid_argument>(testing::ContainsRegex("'mmx'.*portable")));
  ::setenv("SHARDRUN_CPU_ISA", "portable", 1);
  EXPECT_EQ(&kernels(), &kPortable);
}

}  // namespace
}  // namespace shardrun::kernels::cpu
