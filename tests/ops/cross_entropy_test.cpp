#include "runtime/ops/cross_entropy.h"

#include <cmath>

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include "tests/ops/device_test.h"

namespace shardrun::ops {
namespace {

using test::close;
using test::equal;
using test::fails_with;

struct LossAndGradient {
  at::Tensor loss;
  at::Tensor gradient;
};

LossAndGradient atens(const at::Tensor& logits, const at::Tensor& labels, double upstream) {
  const at::Tensor leaf = logits.to(at::kDouble).requires_grad_();
  const at::Tensor loss = at::cross_entropy_loss(leaf, labels, {}, at::Reduction::Sum);
  loss.mul(upstream).backward();
  return {loss, leaf.grad()};
}

/// Half a unit in the last place, and the error of an fp32 exponent as low as -30.
double tolerance(at::ScalarType type) { return 4e-6 + test::rounding(type); }

class CrossEntropy : public test::DeviceTest {
 protected:
  at::Tensor leaf_of(const at::Tensor& logits) const { return logits.to(device()).clone().requires_grad_(); }

  void expect_like_aten(const at::Tensor& logits, const at::Tensor& labels, double upstream = 1) {
    const LossAndGradient expected = atens(logits, labels, upstream);
    const at::Tensor leaf = leaf_of(logits);
    const at::Tensor loss = cross_entropy_sum(leaf.clone(), place(labels));
    loss.mul(upstream).backward();
    EXPECT_EQ(loss.scalar_type(), at::kFloat);
    EXPECT_TRUE(close(loss, expected.loss, 1e-6, 1e-6));
    // p - 1 cancels, and fp16 has subnormals.
    EXPECT_TRUE(
        close(leaf.grad(), expected.gradient, tolerance(logits.scalar_type()), 2e-7 * upstream + 0x1p-25));
  }

  const at::Tensor some_labels_ = at::arange(4, 0, -1, at::kLong);
};

TEST_P(CrossEntropy, MatchesAtenWithIgnoredRows) {
  for (const auto type : test::kFloatTypes) {
    for (const std::int64_t classes : {1, 2, 7, 16, 17, 77, 1025, 50257}) {
      SCOPED_TRACE(testing::Message() << classes << " classes of " << type);
      const at::Tensor labels = at::randint(classes, {9}, at::kLong);
      labels[0].fill_(0);
      labels[4].fill_(kIgnoredLabel);
      labels[8].fill_(classes - 1);
      expect_like_aten(at::randn({9, classes}).mul(3).to(type), labels, 0.37);
    }
  }
}

TEST_P(CrossEntropy, LosesNoPrecisionToLargeLogits) {
  for (const double shift : {-1e4, 1e4}) expect_like_aten(at::randn({4, 100}).add(shift), some_labels_);
}

TEST_P(CrossEntropy, ScalesBeforeRounding) {
  // Unscaled, most of these gradients would be below fp16's smallest value.
  const at::Tensor logits = at::randn({4, 300}).to(at::kHalf);
  logits.select(1, 9).fill_(19);
  const at::Tensor leaf = leaf_of(logits);
  cross_entropy_sum(leaf.clone(), place(some_labels_)).mul(32768).backward();
  EXPECT_TRUE(close(leaf.grad(), atens(logits, some_labels_, 32768).gradient, tolerance(at::kHalf), 0x1p-25));
}

TEST_P(CrossEntropy, TreatsNonFiniteLogitsAsAtenDoes) {
  const at::Tensor labels = at::full({2}, 3, at::kLong);
  for (const auto type : test::kFloatTypes) {
    for (const float value : {-INFINITY, INFINITY, NAN}) {
      for (const auto& [first, end] : {std::pair{0, 1}, {3, 4}, {36, 37}, {4, 37}, {0, 37}}) {
        SCOPED_TRACE(testing::Message() << value << " in [" << first << ", " << end << ") of " << type);
        const at::Tensor logits = at::randn({2, 37}).to(type);
        logits[1].slice(0, first, end).fill_(value);
        expect_like_aten(logits, labels);
      }
    }
  }
}

TEST_P(CrossEntropy, IgnoredRowsMayHoldAnything) {
  const at::Tensor leaf = leaf_of(at::full({3, 20}, NAN, at::kFloat));
  const at::Tensor loss = cross_entropy_sum(leaf.clone(), place(at::full({3}, kIgnoredLabel, at::kLong)));
  loss.backward();
  EXPECT_EQ(loss.item<float>(), 0);
  EXPECT_TRUE(equal(leaf.grad(), at::zeros({3, 20})));
}

TEST_P(CrossEntropy, TakesNoRows) { expect_like_aten(at::zeros({0, 11}), at::zeros({0}, at::kLong)); }

TEST_P(CrossEntropy, TakesTransposedLogits) {
  const at::Tensor logits = at::randn({9, 4});
  const at::Tensor leaf = leaf_of(logits);
  cross_entropy_sum(leaf.clone().t(), place(some_labels_)).backward();
  EXPECT_TRUE(close(leaf.grad().t(), atens(logits.t(), some_labels_, 1).gradient, 1e-5, 2e-7));
}

TEST_P(CrossEntropy, WorksInPlaceOnAPaddedVocabularyAtAnyOffset) {
  for (const auto type : test::kFloatTypes) {
    for (const std::int64_t offset : {0, 1, 5}) {
      const at::Tensor values = at::randn({4, 48}).to(type);
      const at::Tensor padded = place(values, offset);
      const at::Tensor logits = padded.slice(1, 0, 41);
      const at::Tensor labels = place(some_labels_);
      const CrossEntropyForward forward = cross_entropy_forward(logits, labels);
      cross_entropy_backward(logits, labels, forward.normalizers, place(at::full({}, 2, at::kFloat)));

      const LossAndGradient expected = atens(values.slice(1, 0, 41), some_labels_, 2);
      EXPECT_TRUE(close(forward.loss, expected.loss, 1e-6));
      EXPECT_TRUE(close(logits, expected.gradient, tolerance(type), 4e-7));
      EXPECT_TRUE(equal(padded.slice(1, 41), values.slice(1, 41)));
    }
  }
}

TEST_P(CrossEntropy, GivesTheSameBitsForAnyNumberOfThreads) {
  const at::Tensor logits = place(at::randn({300, 1000}));
  const at::Tensor labels = place(at::randint(1000, {300}, at::kLong));
  const at::Tensor alone = cross_entropy_sum(logits, labels);
  at::set_num_threads(3);
  EXPECT_TRUE(equal(cross_entropy_sum(logits, labels), alone));
}

TEST_P(CrossEntropy, NeverOverwritesALeaf) {
  const at::Tensor logits = at::randn({4, 5});
  const at::Tensor leaf = leaf_of(logits);
  cross_entropy_sum(leaf, place(some_labels_)).backward();
  cross_entropy_sum(leaf.view({4, 5}), place(some_labels_)).backward();
  EXPECT_TRUE(equal(leaf, logits));
  EXPECT_TRUE(close(leaf.grad(), atens(logits, some_labels_, 2).gradient, 1e-5, 4e-7));
}

TEST_P(CrossEntropy, FailsWhereOverwrittenLogitsWouldBeUsed) {
  const at::Tensor leaf = leaf_of(at::randn({4, 5}));
  const at::Tensor labels = place(some_labels_);

  const at::Tensor retained = cross_entropy_sum(leaf.clone(), labels);
  retained.backward({}, /*retain_graph=*/true);
  EXPECT_THAT([&] { retained.backward(); }, fails_with("overwrote the logits"));

  EXPECT_THAT([&] { cross_entropy_sum(leaf.clone(), labels).backward({}, true, /*create_graph=*/true); },
              fails_with("no second derivative"));

  // tanh saves its result.
  EXPECT_THAT([&] { cross_entropy_sum(leaf.tanh(), labels).backward(); },
              testing::ThrowsMessage<c10::Error>(testing::HasSubstr("modified by an inplace operation")));
}

TEST_P(CrossEntropy, RefusesBadLabels) {
  const at::Tensor logits = place(at::randn({4, 5}));
  EXPECT_THAT([&] { cross_entropy_sum(logits, place(some_labels_.slice(0, 1))); },
              fails_with("but 3 labels"));
  EXPECT_THAT([&] { cross_entropy_sum(logits, place(some_labels_.to(at::kInt))); }, fails_with("is Int"));
  // A failed assertion would leave the GPU unusable for the other tests.
  if (device().is_cuda()) return;
  for (const int label : {-1, 5}) {
    some_labels_[2].fill_(label);
    EXPECT_THAT([&] { cross_entropy_sum(logits, some_labels_); },
                testing::ThrowsMessage<InputError>(testing::HasSubstr(fmt::format("row 2 is {}", label))));
  }
}

std::vector<std::string> seen_operators;

void note_operator(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard below(c10::DispatchKey::TESTING_ONLY_GenericMode);
  seen_operators.push_back(handle.schema().name());
  handle.callBoxed(stack);
}

TEST_P(CrossEntropy, BothPassesGoThroughTheDispatcher) {
  auto library = MAKE_TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<note_operator>());
  const c10::impl::IncludeDispatchKeyGuard watch(c10::DispatchKey::TESTING_ONLY_GenericMode);
  seen_operators.clear();
  cross_entropy_sum(leaf_of(at::randn({4, 5})), place(some_labels_)).backward();
  EXPECT_THAT(seen_operators,
              testing::IsSupersetOf({"shardrun::cross_entropy_forward", "shardrun::cross_entropy_backward"}));
}

SHARDRUN_ON_EACH_DEVICE(CrossEntropy);

}  // namespace
}  // namespace shardrun::ops
