#include "runtime/ops/tokens.h"

#include <cmath>

#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/stack.h>

#include "tests/ops/device_test.h"

namespace shardrun::ops {
namespace {

using at::Tensor;
using test::close;
using test::equal;
using test::exact;
using test::fails_with;

/// Around vectors, packs, a warp's packs and bands. The last has more than 16 rows in a band.
constexpr std::array<std::int64_t, 2> kShapes[] = {{0, 5},   {1, 3},    {17, 16}, {33, 77},
                                                   {5, 768}, {3, 1031}, {8200, 8}};
constexpr Curve kCurves[] = {Curve::kGelu, Curve::kTanhGelu, Curve::kSilu};

Tensor atens_curve(Curve curve, const Tensor& x) {
  return curve == Curve::kSilu ? at::silu(x) : at::gelu(x, curve == Curve::kGelu ? "none" : "tanh");
}

class Tokens : public test::DeviceTest {
 protected:
  /// Every other one is off any pack's boundary.
  Tensor random(c10::IntArrayRef shape, at::ScalarType type, bool wanted = true) {
    return wanted ? place(at::randn(shape).to(type), made_++ % 2) : Tensor();
  }

  /// What the mask multiplies by, as the CPU draws it.
  static Tensor factors(const Dropout& dropout, c10::IntArrayRef shape) {
    return norm_forward({.input = at::ones(shape), .dropout = dropout}, {}).output.to(at::kDouble);
  }

  /// One rounding, of a sum of `terms` fp32 numbers near 1.
  static testing::AssertionResult near(const Tensor& found, const Tensor& expected, std::int64_t terms = 1) {
    return close(found, expected, test::rounding(found.scalar_type()) + 2e-6, 3e-6 * std::sqrt(terms));
  }

  static void expect_gradient(const Tensor& found, const Tensor& leaf, std::int64_t terms = 1) {
    ASSERT_EQ(found.defined(), leaf.defined());
    if (!leaf.defined()) return;
    EXPECT_TRUE(near(found, leaf.grad(), terms));
  }

  void expect_like_aten(const Blend& blend, const Norm& norm) {
    const auto [rows, width] = std::pair(blend.input.size(0), blend.input.size(1));
    const Tensor gradient = random({rows, width}, blend.input.scalar_type());
    const NormForward ours = norm_forward(blend, norm);
    const NormGradients of = norm_backward(ours.record, gradient);

    const Blend leaves = {exact(blend.input), exact(blend.bias), {}, exact(blend.residual)};
    const Tensor weight = exact(norm.weight);
    const Tensor shift = exact(norm.shift);
    Tensor x = leaves.bias.defined() ? leaves.input.add(leaves.bias) : leaves.input;
    x = x.mul(factors(blend.dropout, {rows, width}));
    if (leaves.residual.defined()) x = x.add(leaves.residual);
    if (weight.defined()) {
      EXPECT_TRUE(near(ours.record.sum, x));
      x = x.add(exact(ours.record.sum).sub(x).detach());
      x = norm.centred ? at::layer_norm(x, {width}, weight, shift, norm.epsilon)
                       : at::rms_norm(x, {width}, weight, norm.epsilon);
    }
    x.backward(exact(gradient));
    EXPECT_TRUE(near(ours.output, x));
    expect_gradient(of.input, leaves.input);
    if (leaves.residual.defined()) expect_gradient(of.residual, leaves.residual);
    expect_gradient(of.bias, leaves.bias, rows);
    expect_gradient(of.weight, weight, rows);
    expect_gradient(of.shift, shift, rows);
  }

 private:
  std::int64_t made_ = 0;
};

TEST_P(Tokens, EveryCombinationOfStepsMatchesAten) {
  enum Kind { kNoNorm, kLayerNorm, kWithoutShift, kRmsNorm };
  for (const auto type : test::kFloatTypes) {
    for (const auto& shape : kShapes) {
      for (int steps = 0; steps < 32; steps += shape[0] > 100 ? 15 : 1) {
        SCOPED_TRACE(testing::Message()
                     << "steps " << steps << " on " << c10::IntArrayRef(shape) << " of " << type);
        const int kind = steps / 8;
        expect_like_aten(
            {random(shape, type), random({shape[1]}, type, (steps & 1) != 0),
             Dropout::draw((steps & 2) != 0 ? 0.3 : 0, device()), random(shape, type, (steps & 4) != 0)},
            {random({shape[1]}, type, kind != kNoNorm), random({shape[1]}, type, kind == kLayerNorm), 0.1,
             kind != kRmsNorm});
      }
    }
  }
}

TEST_P(Tokens, ANormLosesNoVarianceToALargeMean) {
  const Tensor input = place(at::randn({4, 300}).add(1000));
  const Tensor output = norm_forward({input}, {place(at::ones({300})), {}, 1e-12}).output;
  // The mean itself is rounded, at 1000, to 6e-5.
  EXPECT_TRUE(close(output, at::layer_norm(exact(input), {300}, {}, {}, 1e-12), 1e-6, 2e-4));
}

TEST_P(Tokens, MasksAreIndependentAcrossRowsColumnsAndSeeds) {
  constexpr std::int64_t kSide = 512;
  constexpr double kChance = 0.1;
  const Tensor ones = place(at::ones({kSide, kSide}));
  const auto standardized = [&](const Dropout& dropout) {
    const Tensor lost = norm_forward({.input = ones, .dropout = dropout}, {}).output.cpu().eq(0);
    return lost.to(at::kDouble).sub(kChance).div(std::sqrt(kChance * (1 - kChance)));
  };
  const Dropout first = Dropout::draw(kChance, device());
  const Tensor mask = standardized(first);
  // Five standard deviations.
  const auto expect_no_mean = [](const Tensor& terms) {
    EXPECT_NEAR(terms.mean().item<double>(), 0, 5.0 / kSide);
  };
  expect_no_mean(mask);
  expect_no_mean(mask.mul(standardized(Dropout::draw(kChance, device()))));
  expect_no_mean(mask.mul(standardized({kChance, first.seed + 1})));
  for (const std::int64_t lag : {1, 2, 3, 4, 8, 16, 32, 64, 128}) {
    for (const std::int64_t axis : {0, 1}) expect_no_mean(mask.mul(mask.roll(lag, axis)));
    expect_no_mean(mask.mul(mask.roll({lag, lag}, {0, 1})));
  }
  for (const std::int64_t axis : {0, 1}) {
    EXPECT_NEAR(mask.sum(axis).square().mean().item<double>() / kSide, 1, 5 * std::sqrt(2.0 / kSide));
  }
}

TEST_P(Tokens, DropoutFollowsTheDefaultGeneratorAndKeepsTheMean) {
  const Dropout first = Dropout::draw(0.25, device());
  EXPECT_NE(Dropout::draw(0.25, device()).seed, first.seed);
  at::manual_seed(1);
  EXPECT_EQ(Dropout::draw(0.25, device()).seed, first.seed);
  EXPECT_FLOAT_EQ(factors(first, {9, 9}).max().item<float>(), 1 / 0.75);
  EXPECT_TRUE(factors({1, first.seed}, {9, 9}).eq(0).all().item<bool>());
}

TEST_P(Tokens, ActivationsMatchAten) {
  for (const auto type : test::kFloatTypes) {
    for (const auto& shape : kShapes) {
      for (int choice = 0; choice < 12; choice += shape[0] > 100 ? 5 : 1) {
        SCOPED_TRACE(testing::Message()
                     << "choice " << choice << " on " << c10::IntArrayRef(shape) << " of " << type);
        const Activation given = {kCurves[choice / 4], random(shape, type),
                                  random({shape[1]}, type, (choice & 1) != 0),
                                  random(shape, type, (choice & 2) != 0)};
        const Tensor gradient = random(shape, type);
        const Activation leaves = {given.curve, exact(given.input), exact(given.bias), exact(given.factor)};
        Tensor x =
            atens_curve(given.curve, leaves.bias.defined() ? leaves.input.add(leaves.bias) : leaves.input);
        if (leaves.factor.defined()) x = x.mul(leaves.factor);
        x.backward(exact(gradient));

        const ActivationGradients of = activation_backward(given, gradient);
        EXPECT_TRUE(near(activation_forward(given), x));
        expect_gradient(of.input, leaves.input);
        expect_gradient(of.bias, leaves.bias, shape[0]);
        expect_gradient(of.factor, leaves.factor);
      }
    }
  }
}

TEST_P(Tokens, CurvesHaveSinglePrecisionFarOut) {
  const Tensor input = place(at::cat({at::linspace(-12, 12, 4001), at::linspace(-6e4, 6e4, 101)}));
  for (const Curve curve : kCurves) {
    const Tensor leaf = exact(input);
    const Tensor expected = atens_curve(curve, leaf);
    expected.sum().backward();
    EXPECT_TRUE(close(activation_forward({curve, input}), expected, 4e-7, 4e-7));
    EXPECT_TRUE(close(activation_backward({curve, input}, input.new_ones(input.sizes())).input, leaf.grad(),
                      0, 6e-7));
  }
}

TEST_P(Tokens, AnOverflowReachesTheGradients) {
  for (const float value : {INFINITY, NAN}) {
    const Tensor input = random({3, 21}, at::kHalf);
    const Tensor vector = random({21}, at::kHalf);
    const Tensor gradient = random({3, 21}, at::kHalf);
    gradient[2][20].fill_(value);
    const NormGradients of =
        norm_backward(norm_forward({input, vector}, {vector, vector, 1e-5}).record, gradient);
    const ActivationGradients through = activation_backward({Curve::kGelu, input, vector}, gradient);
    for (const Tensor& found : {of.input, of.bias, of.weight, of.shift, through.input, through.bias}) {
      EXPECT_FALSE(found.isfinite().all().item<bool>());
    }
  }
}

TEST_P(Tokens, RotationMatchesAten) {
  for (const auto type : test::kFloatTypes) {
    for (const std::int64_t pairs : {1, 3, 8, 21, 64}) {
      const Tensor input = random({7, 3 * 2 * pairs}, type);
      const Tensor gradient = random(input.sizes(), type);
      const Tensor angles = random({2, 7, pairs}, type);
      const Tensor leaf = exact(input);
      const std::vector<Tensor> half = leaf.view({7, 3, 2, pairs}).unbind(2);
      const std::vector<Tensor> by = exact(angles).unsqueeze(2).unbind(0);
      const Tensor expected =
          at::stack({half[0].mul(by[0]).sub(half[1].mul(by[1])), half[1].mul(by[0]).add(half[0].mul(by[1]))},
                    2)
              .flatten(1);
      expected.backward(exact(gradient));
      EXPECT_TRUE(near(rotate(input, angles, false), expected));
      EXPECT_TRUE(near(rotate(gradient, angles, true), leaf.grad()));
    }
  }
}

TEST_P(Tokens, GiveTheSameBitsForAnyNumberOfThreads) {
  const Tensor input = random({700, 600}, at::kFloat);
  const Tensor vector = random({600}, at::kFloat);
  const auto results = [&] {
    const NormForward forward = norm_forward({input, vector, {0.1, 7}, input}, {vector, vector, 1e-5});
    const NormGradients of = norm_backward(forward.record, input);
    return at::cat({forward.output.flatten(), of.input.flatten(), of.bias, of.weight, of.shift,
                    activation_backward({Curve::kGelu, input, vector}, input).bias});
  };
  const Tensor alone = results();
  at::set_num_threads(3);
  EXPECT_TRUE(equal(results(), alone));
}

TEST_P(Tokens, TakeAnyRankAndStrides) {
  const Tensor input = random({5, 3, 4}, at::kFloat).transpose(0, 2);
  EXPECT_TRUE(near(activation_forward({Curve::kSilu, input}), at::silu(exact(input))));
  EXPECT_TRUE(near(activation_forward({Curve::kSilu, input[0][0][0]}), at::silu(exact(input[0][0][0]))));
}

TEST_P(Tokens, RefuseOperandsThatDoNotFit) {
  const Tensor input = random({4, 6}, at::kFloat);
  EXPECT_THAT([&] { norm_forward({input, random({5}, at::kFloat)}, {}); },
              fails_with("5 elements in the bias"));
  EXPECT_THAT([&] { norm_forward({input}, {random({6}, at::kHalf)}); }, fails_with("the weight is Half"));
  EXPECT_THAT([&] { norm_forward({.input = input, .dropout = {1.5}}, {}); }, fails_with("not from 0 to 1"));
  EXPECT_THAT([&] { rotate(input, random({2, 4, 2}, at::kFloat), false); },
              fails_with("not heads of 2 pairs"));
}

SHARDRUN_ON_EACH_DEVICE(Tokens);

}  // namespace
}  // namespace shardrun::ops
