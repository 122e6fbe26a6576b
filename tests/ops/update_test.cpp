#include "runtime/optim/update.h"

#include <cmath>
#include <functional>

#include <ATen/ops/_fused_adagrad.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "kernels/optimizers/base/registry.h"
#include "tests/ops/device_test.h"

namespace shardrun::optim {
namespace {

using config::OptimizerConfig;
using test::close;
using test::equal;
using test::fails_with;
using enum config::OptimizerKind;

constexpr float kGradientScale = 0.125F;

/// Steps an fp64 segment whose gradient is already scaled.
using Reference = std::function<void(const OptimizerConfig&, std::int64_t count, const Segment&)>;

/// The operators behind torch.optim's Adam, AdamW, Adagrad and SGD with fused=True.
void torch_optim(const OptimizerConfig& c, std::int64_t count, const Segment& s) {
  const at::Tensor step = at::full({}, count, at::kFloat);
  if (c.kind == kSgd) {
    at::_fused_sgd_(s.master, s.gradient, s.moments, c.weight_decay, c.momentum, c.learning_rate, c.dampening,
                    c.nesterov, /*maximize=*/false, /*is_first_step=*/count == 1);
  } else if (c.kind == kAdagrad) {
    at::_fused_adagrad_(s.master, s.gradient, s.moments, step, c.learning_rate, /*lr_decay=*/0,
                        c.weight_decay, c.epsilon, /*maximize=*/false);
  } else if (c.decoupled_decay) {
    at::_fused_adamw_(s.master, s.gradient, s.moments[0], s.moments[1], {}, step, c.learning_rate, c.beta1,
                      c.beta2, c.weight_decay, c.epsilon, /*amsgrad=*/false, /*maximize=*/false);
  } else {
    at::_fused_adam_(s.master, s.gradient, s.moments[0], s.moments[1], {}, step, c.learning_rate, c.beta1,
                     c.beta2, c.weight_decay, c.epsilon, /*amsgrad=*/false, /*maximize=*/false);
  }
}

void lion(const OptimizerConfig& c, std::int64_t /*count*/, const Segment& s) {
  const at::Tensor direction = s.gradient.lerp(s.moments[0], c.beta1).sign();
  s.master.mul_(1 - c.learning_rate * c.weight_decay).sub_(direction, c.learning_rate);
  s.moments[0].lerp_(s.gradient, 1 - c.beta2);
}

void lamb(const OptimizerConfig& c, std::int64_t count, const Segment& s) {
  const at::Tensor m = s.moments[0].lerp_(s.gradient, 1 - c.beta1);
  const at::Tensor v = s.moments[1].lerp_(s.gradient.square(), 1 - c.beta2);
  const at::Tensor root = c.epsilon_inside_sqrt ? v.add(c.epsilon).sqrt() : v.sqrt().add(c.epsilon);
  const at::Tensor u = m.div(root).add(s.master, c.weight_decay);
  const at::Tensor ratio = s.master.norm().div(u.norm()).clamp(c.min_trust_ratio, c.max_trust_ratio);
  const double correction = std::sqrt(1 - std::pow(c.beta2, count)) / (1 - std::pow(c.beta1, count));
  s.master.sub_(u.mul(ratio), c.learning_rate * (c.bias_correction ? correction : 1));
}

/// Every optimizer in kernels/optimizers, and SGD with a momentum too.
std::vector<OptimizerConfig> each_rule() {
  std::vector<OptimizerConfig> configs{{.kind = kSgd, .momentum = 0.9}};
  for (int kind = 0; kind < std::ssize(kernels::optimizers()); ++kind) {
    configs.push_back({.kind = static_cast<config::OptimizerKind>(kind), .weight_decay = 0.1});
  }
  return configs;
}

Segment slice(const Segment& whole, std::int64_t first, std::int64_t end) {
  Segment part{whole.master.slice(0, first, end),
               whole.gradient.slice(0, first, end),
               {},
               whole.compute.slice(0, first, end)};
  for (const at::Tensor& moment : whole.moments) part.moments.push_back(moment.slice(0, first, end));
  return part;
}

class Update : public test::DeviceTest {
 protected:
  /// With an offset, each array has another.
  Segment segment_of(const OptimizerConfig& config, const at::Tensor& master, at::ScalarType compute_type,
                     std::int64_t offset = 0) {
    const at::Tensor zeros = at::zeros_like(master);
    Segment segment{
        place(master, offset), place(zeros, 2 * offset), {}, place(zeros.to(compute_type), 3 * offset)};
    for (std::size_t i = 0; i < moment_names(config).size(); ++i)
      segment.moments.push_back(place(zeros, offset));
    return segment;
  }

  /// One step of a parameter that lies in several pieces.
  void step(const OptimizerConfig& config, std::int64_t count, const std::vector<Segment>& pieces) {
    Step step{.count = count, .gradient_scale = kGradientScale};
    if (config.kind == kLamb) {
      const at::Tensor sums = place(at::zeros({2}, at::kDouble));
      for (const Segment& piece : pieces) add_lamb_norms(config, step, piece, sums);
      step.trust_ratio = trust_ratio(config, sums[0].item<double>(), sums[1].item<double>());
    }
    for (const Segment& piece : pieces) update(config, step, piece);
  }

  void expect_like(const Reference& reference, OptimizerConfig config) {
    config.learning_rate = 0.05;
    for (const std::int64_t numel : {1, 17, 1025, 32769}) {
      const at::ScalarType compute_type = test::kFloatTypes[(numel / 8) % 3];
      const at::Tensor start = at::randn({numel});
      const Segment ours = segment_of(config, start, compute_type, numel % 3);
      Segment exact{.master = start.to(at::kDouble)};
      for (const at::Tensor& moment : ours.moments) exact.moments.push_back(moment.cpu().to(at::kDouble));

      for (std::int64_t count = 1; count <= 4; ++count) {
        const at::Tensor gradient = at::randn({numel});
        ours.gradient.copy_(gradient.div(kGradientScale));
        exact.gradient = gradient.to(at::kDouble);
        step(config, count, {ours});
        reference(config, count, exact);
      }
      // A few fp32 roundings in each of four steps, of numbers near 1.
      EXPECT_TRUE(close(ours.master, exact.master, 1e-6, 1e-6));
      for (std::size_t i = 0; i < ours.moments.size(); ++i) {
        const auto scale = exact.moments[i].abs().max().item<double>();
        EXPECT_TRUE(close(ours.moments[i], exact.moments[i], 1e-6, 1e-6 * scale)) << "moment " << i;
      }
      EXPECT_TRUE(equal(ours.compute, ours.master.to(compute_type)));
    }
  }
};

TEST_P(Update, AdamWMatchesTorchOptim) {
  expect_like(torch_optim, {.kind = kAdam});
  expect_like(torch_optim,
              {.kind = kAdam, .weight_decay = 0.1, .beta1 = 0.8, .beta2 = 0.95, .epsilon = 1e-3});
}

// Where decay cancels the gradient, the first step of Adam and Adagrad is as ill-conditioned as a sign
// unless epsilon is large.
TEST_P(Update, AdamMatchesTorchOptim) {
  expect_like(torch_optim, {.kind = kAdam, .weight_decay = 0.1, .epsilon = 1e-2, .decoupled_decay = false});
}

TEST_P(Update, AdagradMatchesTorchOptim) {
  expect_like(torch_optim, {.kind = kAdagrad, .epsilon = 1e-10});
  expect_like(torch_optim, {.kind = kAdagrad, .weight_decay = 0.1, .epsilon = 1e-2});
}

TEST_P(Update, AdamWithoutBiasCorrectionIsAdamAfterManySteps) {
  expect_like([](const OptimizerConfig& c, std::int64_t, const Segment& s) { torch_optim(c, 1'000'000, s); },
              {.kind = kAdam, .weight_decay = 0.1, .bias_correction = false});
}

TEST_P(Update, SgdMatchesTorchOptim) {
  expect_like(torch_optim, {.kind = kSgd});
  expect_like(torch_optim, {.kind = kSgd, .weight_decay = 0.1, .momentum = 0.9, .dampening = 0.3});
  expect_like(torch_optim, {.kind = kSgd, .weight_decay = 0.1, .momentum = 0.9, .nesterov = true});
}

TEST_P(Update, LionMatchesItsFormula) {
  expect_like(lion, {.kind = kLion, .weight_decay = 0.1, .beta2 = 0.99});
}

TEST_P(Update, LambMatchesItsFormula) {
  expect_like(lamb, {.kind = kLamb, .weight_decay = 0.1});
  expect_like(lamb, {.kind = kLamb, .epsilon = 1e-3, .bias_correction = false, .epsilon_inside_sqrt = true});
  expect_like(lamb, {.kind = kLamb, .max_trust_ratio = 0.1});
  expect_like(lamb, {.kind = kLamb, .min_trust_ratio = 2});
  EXPECT_EQ(trust_ratio({.min_trust_ratio = 2}, 0, 5), 1);
  EXPECT_EQ(trust_ratio({.min_trust_ratio = 2}, 5, 0), 1);
}

TEST_P(Update, ShardBoundariesChangeNoBit) {
  for (const OptimizerConfig& config : each_rule()) {
    const at::Tensor start = at::randn({1100});
    const Segment whole = segment_of(config, start, at::kBFloat16);
    const Segment cut = segment_of(config, start, at::kBFloat16);
    std::vector<Segment> pieces;
    for (std::int64_t first = 0, length = 0; first < 1100; first += length++) {
      pieces.push_back(slice(cut, first, first + length));
    }
    for (std::int64_t count = 1; count <= 3; ++count) {
      cut.gradient.copy_(whole.gradient.copy_(at::randn({1100})));
      step(config, count, {whole});
      step(config, count, pieces);
    }
    EXPECT_TRUE(equal(cut.master, whole.master));
    EXPECT_TRUE(equal(cut.compute, whole.compute));
    for (std::size_t i = 0; i < cut.moments.size(); ++i) EXPECT_TRUE(equal(cut.moments[i], whole.moments[i]));
  }
}

TEST_P(Update, PaddingStaysZero) {
  for (OptimizerConfig config : each_rule()) {
    for (const double epsilon : {1e-8, 0.0}) {
      config.epsilon = epsilon;
      const Segment segment = segment_of(config, at::zeros({21}), at::kHalf);
      step(config, 1, {segment});
      EXPECT_TRUE(equal(segment.master, at::zeros({21})));
      for (const at::Tensor& moment : segment.moments) EXPECT_TRUE(equal(moment, at::zeros({21})));
    }
  }
}

TEST_P(Update, ComputeWeightsMayBeAbsentOrTheMaster) {
  const at::Tensor start = at::randn({21});
  for (const bool same : {false, true}) {
    const at::Tensor master = place(start);
    update({.kind = kSgd, .learning_rate = 0.5}, {},
           {master, place(start), {}, same ? master : at::Tensor()});
    EXPECT_TRUE(equal(master, start.mul(0.5)));
  }
}

TEST_P(Update, NamesItsMomentsAsTorchOptimDoes) {
  using testing::ElementsAre;
  EXPECT_THAT(moment_names({.kind = kAdam}), ElementsAre("exp_avg", "exp_avg_sq"));
  EXPECT_THAT(moment_names({.kind = kLamb}), ElementsAre("exp_avg", "exp_avg_sq"));
  EXPECT_THAT(moment_names({.kind = kLion}), ElementsAre("exp_avg"));
  EXPECT_THAT(moment_names({.kind = kAdagrad}), ElementsAre("sum"));
  EXPECT_THAT(moment_names({.kind = kSgd, .momentum = 0.9}), ElementsAre("momentum_buffer"));
  EXPECT_THAT(moment_names({.kind = kSgd}), ElementsAre());
}

TEST_P(Update, RefusesASegmentThatDoesNotFit) {
  Segment segment = segment_of({.kind = kLion}, at::zeros({4}), at::kHalf);
  EXPECT_THAT([&] { update({.kind = kAdam}, {}, segment); }, fails_with("keeps 2 moments, but was given 1"));
  EXPECT_THAT([&] { update({.kind = kLion}, {.count = 0}, segment); }, fails_with("starts at 1"));
  segment.gradient = segment.compute;
  EXPECT_THAT([&] { update({.kind = kLion}, {}, segment); }, fails_with("the gradient is Half"));
}

SHARDRUN_ON_EACH_DEVICE(Update);

}  // namespace
}  // namespace shardrun::optim
