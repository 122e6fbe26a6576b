#include "runtime/ops/matmul.h"

#include <array>

#include <ATen/ops/empty.h>
#include <ATen/ops/randint.h>

#include "tests/ops/device_test.h"

namespace shardrun::ops {
namespace {

using test::equal;
using test::fails_with;

class Matmul : public test::DeviceTest {};
SHARDRUN_ON_EACH_DEVICE(Matmul);

/// Our kernel alone, whichever library this processor would be given.
class CpuMatmul : public test::DeviceTest {};
INSTANTIATE_TEST_SUITE_P(, CpuMatmul, testing::Values("cpu"), [](const auto& run) { return run.param; });

/// Sums of their products are exact in fp32, in any order.
at::Tensor integers(at::IntArrayRef shape, at::ScalarType dtype) {
  return at::randint(-4, 5, shape).to(dtype);
}

at::Tensor exact_matmul(const at::Tensor& left, const at::Tensor& right) {
  return left.cpu().to(at::kDouble).matmul(right.cpu().to(at::kDouble));
}

at::Tensor by_columns(const at::Tensor& matrix) { return matrix.mT().contiguous().mT(); }

TEST_P(CpuMatmul, IsExactAroundEveryBlockSizeInEveryLayout) {
  constexpr std::array<std::array<std::int64_t, 3>, 14> kShapes{{{1, 1, 1},
                                                                 {3, 5, 0},
                                                                 {2, 7, 3},
                                                                 {5, 16, 17},
                                                                 {12, 33, 15},
                                                                 {13, 31, 256},
                                                                 {25, 257, 257},
                                                                 {8, 1, 600},
                                                                 {1, 70, 513},
                                                                 {14, 35, 511},
                                                                 {7, 40, 512},
                                                                 {26, 300, 1025},
                                                                 {1063, 19, 516},
                                                                 {10, 1030, 515}}};
  for (const at::ScalarType dtype : test::kFloatTypes) {
    for (const auto& [rows, columns, depth] : kShapes) {
      const at::Tensor left = integers({rows, depth}, dtype);
      const at::Tensor right = integers({depth, columns}, dtype);
      const at::Tensor bias = integers({columns}, dtype);
      const at::Tensor expected = exact_matmul(left, right).mul(0.5).add(bias).to(at::kFloat).to(dtype);
      for (int layout = 0; layout < 4; ++layout) {
        const at::Tensor result = place(at::empty({rows, columns}, dtype), layout);
        cpu_matmul(layout % 2 == 0 ? left : by_columns(left), layout < 2 ? right : by_columns(right), 0.5,
                   bias, result);
        ASSERT_TRUE(equal(result, expected))
            << dtype << left.sizes() << right.sizes() << " layout " << layout;
      }
    }
  }
}

TEST_P(CpuMatmul, TakesBatchesOddStridesAndMixedTypes) {
  const at::Tensor left = integers({3, 18, 40}, at::kBFloat16).slice(1, 0, 18, 2).slice(2, 0, 40, 2);
  const at::Tensor right = integers({20, 3, 11}, at::kFloat).transpose(0, 1);
  const at::Tensor addend = integers({9, 1}, at::kHalf);
  const at::Tensor wide = place(at::full({3, 9, 15}, 7.0F));
  cpu_matmul(left, right, 1, addend, wide.narrow(2, 2, 11));
  EXPECT_TRUE(equal(wide.narrow(2, 2, 11), exact_matmul(left, right).add(addend)));
  EXPECT_EQ(wide.narrow(2, 13, 2).ne(7).sum().item<int>() + wide.narrow(2, 0, 2).ne(7).sum().item<int>(), 0);
}

TEST_P(CpuMatmul, GivesTheSameBitsOnAnyNumberOfThreads) {
  for (const at::ScalarType dtype : test::kFloatTypes) {
    const at::Tensor left = at::randn({301, 291}).to(dtype);
    const at::Tensor right = at::randn({291, 210}).to(dtype);
    const at::Tensor alone = at::empty({301, 210});
    at::set_num_threads(1);
    cpu_matmul(left, right, 1, {}, alone);
    EXPECT_TRUE(test::close(alone, exact_matmul(left, right), 0, 1e-4)) << dtype;
    for (const int threads : {2, 3, 8}) {
      at::set_num_threads(threads);
      const at::Tensor shared = place(at::full({301, 210}, NAN));
      cpu_matmul(by_columns(left), by_columns(right), 1, {}, shared);
      EXPECT_TRUE(equal(shared, alone)) << dtype << threads;
    }
  }
}

TEST_P(CpuMatmul, ReadsNothingPastAnOddDepth) {
  for (const at::ScalarType dtype : test::kFloatTypes) {
    at::Tensor left = integers({20, 36}, dtype);
    at::Tensor right = integers({36, 40}, dtype);
    left.select(1, 35).fill_(NAN);
    right.select(0, 35).fill_(NAN);
    for (int layout = 0; layout < 2; ++layout, left = by_columns(left), right = by_columns(right)) {
      const at::Tensor result = at::empty({20, 40});
      cpu_matmul(left.narrow(1, 0, 35), right.narrow(0, 0, 35), 1, {}, result);
      EXPECT_TRUE(equal(result, exact_matmul(left.narrow(1, 0, 35), right.narrow(0, 0, 35)))) << dtype;
    }
  }
}

TEST_P(CpuMatmul, AnInfinityStaysInItsRowAndColumn) {
  for (const at::ScalarType dtype : test::kFloatTypes) {
    const at::Tensor left = integers({7, 9}, dtype);
    const at::Tensor right = integers({9, 19}, dtype);
    left[6][8] = INFINITY;
    right[0][18] = NAN;
    const at::Tensor result = at::empty({7, 19});
    cpu_matmul(by_columns(left), by_columns(right), 1, {}, result);
    EXPECT_TRUE(equal(result.isfinite(), exact_matmul(left, right).isfinite())) << dtype;
  }
}

TEST_P(CpuMatmul, RefusesShapesThatDoNotFit) {
  EXPECT_THAT([] { cpu_matmul(at::randn({2, 3}), at::randn({4, 2}), 1, {}, at::empty({2, 2})); },
              fails_with("[2, 3] times [4, 2] does not make [2, 2]"));
}

TEST_P(Matmul, TransposesAndAddsABias) {
  for (const at::ScalarType dtype : test::kFloatTypes) {
    const at::Tensor left = integers({9, 14}, dtype).to(device());
    const at::Tensor right = integers({21, 9}, dtype).to(device());
    const at::Tensor bias = integers({21}, dtype);
    const at::Tensor result = place(at::empty({14, 21}, dtype));
    matmul(left, right, {.left = true, .right = true}, bias.to(device()), result);
    EXPECT_TRUE(equal(result, exact_matmul(left.t(), right.t()).add(bias))) << dtype;
  }
}

TEST_P(Matmul, AddsOntoFp32Sums) {
  for (const at::ScalarType dtype : test::kFloatTypes) {
    const at::Tensor left = integers({14, 9}, dtype).to(device());
    const at::Tensor right = integers({9, 21}, dtype).to(device());
    const at::Tensor sums = place(at::full({14, 21}, NAN));
    matmul(left, right, {}, {}, sums);
    sums.add_(4096.25);
    matmul(left, right, {}, sums, sums);
    EXPECT_TRUE(equal(sums, exact_matmul(left, right).mul(2).add(4096.25))) << dtype;
  }
}

TEST_P(Matmul, MakesAndReadsTheLogitsOfAnOddVocabulary) {
  for (const at::ScalarType dtype : test::kFloatTypes) {
    for (const std::int64_t words : {63, 65, 1024 + 8, 1024 + 17}) {
      // So small that every sum is exact in bf16.
      const auto signs = [&](at::IntArrayRef shape) { return integers(shape, dtype).sign().to(device()); };
      const at::Tensor input = signs({5, 8});
      const at::Tensor weight = signs({words, 8});
      const at::Tensor bias = signs({words});
      const at::Tensor logits = with_aligned_rows(input, 5, words);
      EXPECT_TRUE(device().is_cpu() || words < 64 ? logits.is_contiguous() : logits.stride(0) % 64 == 0);
      matmul(input, weight, {.right = true}, bias, logits);
      EXPECT_TRUE(equal(logits, exact_matmul(input, weight.t()).add(bias.cpu()))) << dtype << words;

      logits.copy_(signs({5, words}));
      const at::Tensor of_input = input.new_full({5, 8}, NAN);
      matmul(logits, weight, {}, {}, of_input);
      EXPECT_TRUE(equal(of_input, exact_matmul(logits, weight))) << dtype << words;
      const at::Tensor of_weight = input.new_full({words, 8}, NAN, input.options().dtype(at::kFloat));
      matmul(logits, input, {.left = true}, {}, of_weight);
      matmul(logits, input, {.left = true}, of_weight, of_weight);
      EXPECT_TRUE(equal(of_weight, exact_matmul(logits.t(), input).mul(2))) << dtype << words;
    }
  }
}

}  // namespace
}  // namespace shardrun::ops
