#include "runtime/ops/flat.h"

#include <cmath>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include "runtime/ops/self_check.h"
#include "tests/ops/device_test.h"

namespace shardrun::ops {
namespace {

using test::close;
using test::equal;
using test::fails_with;

using Convert = test::DeviceTest;
using Accumulate = test::DeviceTest;
using SelfCheck = test::DeviceTest;

at::Tensor every_value(at::ScalarType type) {
  return at::arange(-32768, 32768, at::kInt).to(at::kShort).view(type);
}

TEST_P(Convert, MatchesAtenAtAnySizeAndOffset) {
  for (const auto from_type : test::kFloatTypes) {
    for (const auto to_type : test::kFloatTypes) {
      for (const std::int64_t numel : test::kAwkwardSizes) {
        const at::Tensor values = at::randn({numel}).to(from_type);
        const at::Tensor to = place(at::zeros({numel}, to_type), numel % 3);
        convert(place(values, numel % 5), to);
        ASSERT_TRUE(equal(to, values.to(to_type))) << from_type << " to " << to_type;
      }
    }
  }
}

TEST_P(Convert, WidensEverySixteenBitValue) {
  for (const auto type : {at::kBFloat16, at::kHalf}) {
    const at::Tensor to = place(at::zeros({65536}));
    convert(place(every_value(type)), to);
    EXPECT_TRUE(equal(to, every_value(type).to(at::kFloat))) << type;
    EXPECT_TRUE(to[0].signbit().item<bool>()) << "the sign of zero";
  }
}

TEST_P(Convert, RoundsTiesSubnormalsAndOverflowAsAtenDoesAndKeepsNans) {
  // Every exponent, with the fractions on and beside each kind of tie.
  const at::Tensor upper = at::arange(-32768, 32768, at::kInt).mul(65536);
  std::vector<at::Tensor> patterns;
  for (const int lower :
       {0, 1, 0x0fff, 0x1000, 0x1001, 0x2000, 0x3000, 0x7fff, 0x8000, 0x8001, 0xefff, 0xf000, 0xffff}) {
    patterns.push_back(upper.add(lower));
  }
  const at::Tensor values = at::cat(patterns).view(at::kFloat);
  for (const auto type : {at::kBFloat16, at::kHalf}) {
    const at::Tensor to = place(at::zeros(values.sizes(), type));
    convert(place(values), to);
    EXPECT_TRUE(equal(to, values.to(type))) << type;
  }
}

TEST_P(Convert, RefusesWhatAKernelCannotTake) {
  const at::Tensor four = place(at::zeros({4}));
  EXPECT_THAT([&] { convert(place(at::zeros({5})), four); }, fails_with("5 elements in the source, not 4"));
  EXPECT_THAT([&] { convert(four.to(at::kDouble), four); }, fails_with("is Double"));
  EXPECT_THAT([&] { convert(place(at::zeros({4, 2})).select(1, 0), four); }, fails_with("contiguous"));
  EXPECT_THAT([&] { convert(four.to(at::kMeta), four); }, fails_with("on meta"));

  const at::Tensor released = four.clone();
  released.storage().set_data_ptr_noswap(c10::DataPtr(nullptr, released.device()));
  EXPECT_THAT([&] { convert(released, four); }, fails_with("released"));
}

at::Tensor squares_of(const at::Tensor& values) {
  return values.cpu().to(at::kDouble).square().sum().view({1});
}

TEST_P(Accumulate, AddsAnyNumberOfPartsInOrder) {
  for (const auto type : test::kFloatTypes) {
    for (const std::int64_t numel : test::kAwkwardSizes) {
      for (const int count : {0, 1, 3, 16, 17, 35}) {
        if (count > 3 && numel != 63) continue;
        for (const Onto onto : {Onto::kZeros, Onto::kContent}) {
          at::Tensor expected = onto == Onto::kZeros ? at::zeros({numel}) : at::randn({numel});
          const at::Tensor sum =
              place(onto == Onto::kZeros ? at::full({numel}, NAN, at::kFloat) : expected, numel % 3);
          std::vector<at::Tensor> parts;
          for (int i = 0; i < count; ++i) {
            parts.push_back(place(at::randn({numel}).to(type), i));
            expected = expected.add(parts.back().cpu());
          }
          const at::Tensor squares = place(at::ones({1}, at::kDouble));
          accumulate(parts, sum, onto, squares);
          ASSERT_TRUE(equal(sum, expected)) << count << " of " << type;
          ASSERT_TRUE(close(squares, squares_of(expected).add(1), 1e-13)) << count << " of " << type;
        }
      }
    }
  }
}

TEST_P(Accumulate, AnyOneOfThePartsMayBeTheSum) {
  for (const int count : {1, 2, 17, 20}) {
    for (const int shared : {0, count / 2, count - 1}) {
      std::vector<at::Tensor> parts;
      at::Tensor expected = at::zeros({37});
      for (int i = 0; i < count; ++i) {
        parts.push_back(place(at::randn({37})));
        expected = expected.add(parts.back().cpu());
      }
      accumulate(parts, parts[shared], Onto::kZeros);
      EXPECT_TRUE(equal(parts[shared], expected)) << shared << " of " << count;
    }
  }
}

TEST_P(Accumulate, SquaresAreFiniteExactlyWhenEveryElementIs) {
  for (const float value : {NAN, INFINITY, -INFINITY, 3e38F}) {
    for (const std::int64_t position : {0, 20, 36}) {
      const at::Tensor part = at::randn({37}).to(at::kBFloat16);
      part[position].fill_(value);
      const at::Tensor squares = place(at::zeros({1}, at::kDouble));
      accumulate({place(part)}, place(at::zeros({37})), Onto::kContent, squares);
      EXPECT_EQ(std::isfinite(squares.item<double>()), std::isfinite(value)) << value << " at " << position;
    }
  }
}

TEST_P(Accumulate, GivesTheSameBitsForAnyNumberOfThreads) {
  // On a GPU, more than one sweep of the grid.
  const at::Tensor values = at::randn({device().is_cuda() ? 9'000'001 : 200'001});
  const at::Tensor part = place(values);
  const at::Tensor squares = place(at::zeros({3}, at::kDouble));
  for (int threads = 1; threads <= 3; ++threads) {
    at::set_num_threads(threads);
    const at::Tensor sum = place(values);
    accumulate({part}, sum, Onto::kContent, squares[threads - 1]);
    at::set_num_threads(1);
    EXPECT_TRUE(equal(sum, values.mul(2)));
  }
  EXPECT_TRUE(close(squares[0].view({1}), squares_of(values.mul(2)), 1e-12));
  EXPECT_TRUE(equal(squares, squares[0].expand({3})));
}

TEST_P(Accumulate, RefusesMixedTypes) {
  const at::Tensor fp32 = place(at::zeros({4}));
  const at::Tensor fp16 = fp32.to(at::kHalf);
  EXPECT_THAT([&] { accumulate({fp16, fp32.to(at::kBFloat16)}, fp32, Onto::kZeros); },
              fails_with("BFloat16"));
  EXPECT_THAT([&] { accumulate({fp32}, fp16, Onto::kZeros); }, fails_with("the sum is Half"));
  EXPECT_THAT([&] { accumulate({fp16}, fp32, Onto::kZeros, fp32[0]); }, fails_with("the squares is Float"));
}

TEST_P(SelfCheck, FindsNoProblemAndDrawsNoRandomNumbers) {
  const std::vector<KernelCheck> checks = check_kernels(device());
  const at::Tensor next = at::randn({4});
  at::manual_seed(1);
  EXPECT_TRUE(equal(next, at::randn({4})));
  EXPECT_THAT(checks, testing::Not(testing::IsEmpty()));
  for (const KernelCheck& check : checks) EXPECT_EQ(check.problem, "") << check.kernel;
}

TEST_P(SelfCheck, ReportsEachKernelThatCannotRun) {
  for (const KernelCheck& check : check_kernels(c10::kMeta)) EXPECT_NE(check.problem, "") << check.kernel;
}

SHARDRUN_ON_EACH_DEVICE(Convert);
SHARDRUN_ON_EACH_DEVICE(Accumulate);
SHARDRUN_ON_EACH_DEVICE(SelfCheck);

}  // namespace
}  // namespace shardrun::ops
