#include "runtime/ops/self_check.h"

#include <cmath>
#include <functional>

#include <ATen/ops/arange.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include "runtime/base/error.h"
#include "runtime/ops/cross_entropy.h"
#include "runtime/ops/flat.h"
#include "runtime/ops/operands.h"

// The references run on the CPU, so that a GPU loads none of ATen's kernels just for this.
namespace shardrun::ops {
namespace {

using kernels::Rule;

/// Several blocks on a GPU, and a tail everywhere.
constexpr std::int64_t kNumel = 3001;
/// A few roundings of numbers near 1.
constexpr double kRounding = 2e-6;

/// Varied values in [-1, 1] that leave the random generators alone.
at::Tensor wave(double frequency, at::ScalarType type = at::kFloat) {
  return at::arange(1, kNumel + 1, at::kFloat).mul(frequency).sin().to(type);
}

at::Tensor copy_to(c10::Device device, const at::Tensor& tensor) {
  return tensor.to(tensor.options().device(device), /*non_blocking=*/false, /*copy=*/true);
}

void expect_close(std::string_view what, const at::Tensor& ours, const at::Tensor& atens, double tolerance) {
  const at::Tensor found = ours.cpu().to(at::kDouble).flatten();
  const at::Tensor expected = atens.to(at::kDouble).flatten();
  const auto* const a = found.const_data_ptr<double>();
  const auto* const b = expected.const_data_ptr<double>();
  for (std::int64_t i = 0; i < expected.numel(); ++i) {
    const bool close = std::abs(a[i] - b[i]) <= tolerance * (1 + std::abs(b[i]));
    if (!close) throw Error("element {} of {} is {:.9g}, where ATen has {:.9g}", i, what, a[i], b[i]);
  }
}

void check_convert(c10::Device device, at::ScalarType type) {
  const at::Tensor from = copy_to(device, wave(0.7));
  const at::Tensor to = at::empty_like(from, type);
  convert(from, to);
  expect_close("the copy", to, wave(0.7, type), 0);
  convert(to, from);
  expect_close("the copy back", from, wave(0.7, type), 0);
}

void check_accumulate(c10::Device device, at::ScalarType type) {
  const at::Tensor sum = copy_to(device, wave(0.3));
  const at::Tensor squares = copy_to(device, at::zeros({1}, at::kDouble));
  accumulate({copy_to(device, wave(0.7, type)), copy_to(device, wave(1.1, type))}, sum, Onto::kContent,
             squares);
  const at::Tensor expected = wave(0.3).add(wave(0.7, type)).add(wave(1.1, type));
  expect_close("the sum", sum, expected, 0);
  expect_close("the sum of squares", squares, expected.to(at::kDouble).square().sum(), kRounding);
}

void check_cross_entropy(c10::Device device, at::ScalarType type) {
  constexpr std::int64_t kRows = 3;
  constexpr std::int64_t kClasses = 999;
  constexpr double kUpstream = 64;
  const at::Tensor logits = wave(0.7, type).mul(4).narrow(0, 0, kRows * kClasses).view({kRows, kClasses});
  const at::Tensor labels = at::arange(kRows, at::kLong).mul(499);
  labels[1].fill_(kIgnoredLabel);

  const at::Tensor ours = copy_to(device, logits);
  const at::Tensor our_labels = copy_to(device, labels);
  const CrossEntropyForward forward = cross_entropy_forward(ours, our_labels);
  cross_entropy_backward(ours, our_labels, forward.normalizers,
                         copy_to(device, at::full({}, kUpstream, at::kFloat)));

  const at::Tensor exact = logits.to(at::kDouble);
  const at::Tensor gradient = exact.softmax(1);
  gradient[1].zero_();
  for (const std::int64_t row : {0, 2}) gradient[row][labels[row].item<std::int64_t>()].sub_(1);
  expect_close("the loss", forward.loss, at::cross_entropy_loss(exact, labels, {}, at::Reduction::Sum),
               kRounding);
  expect_close("the gradient", ours, gradient.mul(kUpstream), type == at::kFloat ? kRounding : 0x1p-8);
}

constexpr kernels::Coefficients kStep{.gradient_scale = 0.5F,
                                      .step_size = 0.1F,
                                      .decay = 0.25F,
                                      .shrink = 0.9F,
                                      .first = {0.75F, 0.25F},
                                      .second = {0.875F, 0.125F},
                                      .root_scale = 2,
                                      .epsilon = 0.01F};

struct State {
  at::Tensor master = wave(0.3);
  at::Tensor gradient = wave(0.7);
  at::Tensor first = wave(1.1).abs();
  at::Tensor second = wave(1.3).abs();
};

at::Tensor atens_direction(Rule rule, const State& state) {
  const at::Tensor decay = state.master.mul(kStep.decay);
  at::Tensor gradient = state.gradient.mul(kStep.gradient_scale).add(decay, rule == Rule::kLamb ? 0 : 1);
  at::Tensor first = state.first.lerp(gradient, kStep.first.gain);
  const at::Tensor second = state.second.lerp(gradient.square(), kStep.second.gain);
  switch (rule) {
    case Rule::kAdam:
    case Rule::kLamb:
      return first.div(second.sqrt().mul(kStep.root_scale).add(kStep.epsilon))
          .add(decay, rule == Rule::kLamb ? 1 : 0);
    case Rule::kLion:
      return first.sign();
    case Rule::kAdagrad:
      return gradient.div(state.first.add(gradient.square()).sqrt().add(kStep.epsilon));
    case Rule::kMomentumSgd:
      return first;
    case Rule::kSgd:
      break;
  }
  return gradient;
}

void check_update(c10::Device device, Rule rule) {
  const State before;
  const State ours{copy_to(device, before.master), copy_to(device, before.gradient),
                   copy_to(device, before.first), copy_to(device, before.second)};
  const at::Tensor compute = at::empty_like(ours.master, at::kBFloat16);
  const at::Tensor sums = copy_to(device, at::zeros({2}, at::kDouble));
  const kernels::Update pass{.numel = kNumel,
                             .rule = rule,
                             .coefficients = kStep,
                             .master = ours.master.data_ptr<float>(),
                             .gradient = ours.gradient.data_ptr<float>(),
                             .moments = {ours.first.data_ptr<float>(), ours.second.data_ptr<float>()},
                             .compute = compute.data_ptr(),
                             .compute_type = kernels::Type::kBf16};
  const Operands operands("self-check", ours.master.device());
  const at::Tensor direction = atens_direction(rule, before);
  if (rule == Rule::kLamb) {
    operands.backend().add_lamb_norms(pass, sums.data_ptr<double>());
    expect_close("the master's norm", sums[0], before.master.square().sum(), kRounding);
    expect_close("the update's norm", sums[1], direction.square().sum(), kRounding);
  }
  operands.backend().update(pass);
  expect_close("the master", ours.master, before.master.mul(kStep.shrink).sub(direction, kStep.step_size),
               kRounding);
  expect_close("the 16-bit weights", compute, ours.master.cpu().to(at::kBFloat16), 0);
}

KernelCheck run(std::string kernel, const std::function<void()>& check) {
  try {
    check();
    return {.kernel = std::move(kernel)};
  } catch (const c10::Error& error) {
    return {.kernel = std::move(kernel), .problem = error.what_without_backtrace()};
  } catch (const std::exception& error) {
    return {.kernel = std::move(kernel), .problem = error.what()};
  }
}

}  // namespace

std::vector<KernelCheck> check_kernels(c10::Device device) {
  constexpr std::pair<const char*, at::ScalarType> kTypes[] = {
      {"fp32", at::kFloat}, {"bf16", at::kBFloat16}, {"fp16", at::kHalf}};
  constexpr std::pair<const char*, Rule> kRules[] = {
      {"Adam", Rule::kAdam},       {"Lamb", Rule::kLamb}, {"Lion", Rule::kLion},
      {"Adagrad", Rule::kAdagrad}, {"SGD", Rule::kSgd},   {"SGD with momentum", Rule::kMomentumSgd}};
  const c10::NoGradGuard no_grad;
  std::vector<KernelCheck> checks;
  for (const auto& [name, type] : kTypes) {
    checks.push_back(run(fmt::format("convert {}", name), std::bind_front(check_convert, device, type)));
    checks.push_back(
        run(fmt::format("accumulate {}", name), std::bind_front(check_accumulate, device, type)));
    checks.push_back(
        run(fmt::format("cross-entropy {}", name), std::bind_front(check_cross_entropy, device, type)));
  }
  for (const auto& [name, rule] : kRules)
    checks.push_back(run(name, std::bind_front(check_update, device, rule)));
  return checks;
}

void require_kernels(c10::Device device) {
  for (const KernelCheck& check : check_kernels(device)) {
    if (check.problem.empty()) continue;
    throw Error("the {} kernel disagrees with LibTorch on {}: {}. Run `shardrun doctor`", check.kernel,
                device.str(), check.problem);
  }
}

}  // namespace shardrun::ops
