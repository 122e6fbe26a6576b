#include "runtime/ops/self_check.h"

#include <array>
#include <cmath>
#include <functional>
#include <tuple>

#include <ATen/ops/arange.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <c10/util/accumulate.h>

#include "kernels/cpu/kernels.h"
#include "kernels/optimizers/base/registry.h"
#include "runtime/base/error.h"
#include "runtime/ops/attention.h"
#include "runtime/ops/cross_entropy.h"
#include "runtime/ops/flat.h"
#include "runtime/ops/gpu.h"
#include "runtime/ops/matmul.h"
#include "runtime/ops/operands.h"
#include "runtime/ops/tokens.h"

// The references run on the CPU, so that a GPU loads none of ATen's kernels just for this.
namespace shardrun::ops {
namespace {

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

void expect_close(std::string_view what, const at::Tensor& ours, const at::Tensor& reference,
                  double tolerance) {
  const at::Tensor found = ours.cpu().to(at::kDouble).flatten();
  const at::Tensor expected = reference.to(at::kDouble).flatten();
  const auto* const a = found.const_data_ptr<double>();
  const auto* const b = expected.const_data_ptr<double>();
  for (std::int64_t i = 0; i < expected.numel(); ++i) {
    const bool close = std::abs(a[i] - b[i]) <= tolerance * (1 + std::abs(b[i]));
    if (!close)
      throw Error("element {} of {} is {:.9g}, where the reference has {:.9g}", i, what, a[i], b[i]);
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

void check_matmul(at::ScalarType type) {
  // Sums of products of small whole numbers are exact.
  const auto matrix = [&](double frequency, std::int64_t rows, std::int64_t columns) {
    return wave(frequency).mul(8).round().to(type).narrow(0, 0, rows * columns).view({rows, columns});
  };
  const auto by_columns = [](const at::Tensor& x) { return x.t().contiguous().t(); };
  // Two blocks of depth; then several tiles, with tails.
  for (const auto& [rows, depth, columns] : {std::array{11, 261, 9}, std::array{29, 53, 55}}) {
    const at::Tensor left = matrix(0.7, rows, depth);
    const at::Tensor right = matrix(1.1, depth, columns);
    const at::Tensor expected = left.to(at::kDouble).mm(right.to(at::kDouble));
    for (const at::Tensor& first : {left, by_columns(left)}) {
      for (const at::Tensor& second : {right, by_columns(right)}) {
        const at::Tensor result = at::empty_like(expected, at::kFloat);
        cpu_matmul(first, second, 1, {}, result);
        expect_close("the matmul", result, expected, 0);
      }
    }
  }
}

/// Three bands of rows, of which some start on a pack's boundary and most do not.
constexpr std::int64_t kTokens = 37;
constexpr std::int64_t kWidth = 81;

/// One operand, as the kernel gets it and as the reference does.
struct Sample {
  Sample(c10::Device device, at::ScalarType type, double frequency,
         c10::IntArrayRef shape = {kTokens, kWidth})
      : exact(wave(frequency, type).narrow(0, 0, c10::multiply_integers(shape)).view(shape).to(at::kDouble)),
        given(copy_to(device, exact.to(type))) {}

  at::Tensor exact;
  at::Tensor given;
};

/// One rounding to the type, after a sum over the tokens in fp32.
double tolerance_of(at::ScalarType type) { return type == at::kFloat ? 10 * kRounding : 0x1p-8; }

/// What each element is multiplied by.
at::Tensor mask_of(const Dropout& dropout) {
  const kernels::Dropout formula = dropout.for_kernel();
  at::Tensor mask = at::zeros({kTokens, kWidth}, at::kDouble);
  auto* const factors = mask.data_ptr<double>();
  for (std::int64_t i = 0; i < mask.numel(); ++i) {
    factors[i] = formula.row(i / kWidth).apply(1.0F, static_cast<std::uint32_t>(i % kWidth));
  }
  return mask;
}

void check_layer_norm(c10::Device device, at::ScalarType type) {
  const Sample input(device, type, 0.7);
  const Sample residual(device, type, 1.1);
  const Sample gradient(device, type, 1.3);
  const Sample bias(device, type, 0.3, {kWidth});
  const Sample weight(device, type, 1.7, {kWidth});
  const Sample shift(device, type, 1.9, {kWidth});
  const Blend blend = {
      input.given, bias.given, {.probability = 0.25, .seed = -123456789012345}, residual.given};
  const at::Tensor mask = mask_of(blend.dropout);
  const double tolerance = tolerance_of(type);

  const at::Tensor exact_sum = input.exact.add(bias.exact).mul(mask).add(residual.exact);
  expect_close("the sum alone", norm_forward(blend, {}).output, exact_sum, tolerance);
  const NormForward ours = norm_forward(blend, {weight.given, shift.given, 0.01});
  expect_close("the sum", ours.record.sum, exact_sum, tolerance);
  const at::Tensor sum = ours.record.sum.cpu().to(at::kDouble);
  const auto [output, mean, inverse] = at::native_layer_norm(sum, {kWidth}, weight.exact, shift.exact, 0.01);
  expect_close("the output", ours.output, output, tolerance);

  const NormGradients of = norm_backward(ours.record, gradient.given);
  const auto [of_sum, of_weight, of_shift] = at::native_layer_norm_backward(
      gradient.exact, sum, {kWidth}, mean, inverse, weight.exact, shift.exact, {true, true, true});
  expect_close("the residual's gradient", of.residual, of_sum, tolerance);
  expect_close("the input's gradient", of.input, of_sum.mul(mask), tolerance);
  expect_close("the bias's gradient", of.bias, of_sum.mul(mask).sum(0), tolerance);
  expect_close("the weight's gradient", of.weight, of_weight, tolerance);
  expect_close("the shift's gradient", of.shift, of_shift, tolerance);
}

void check_rms_norm(c10::Device device, at::ScalarType type) {
  const Sample input(device, type, 0.07);
  const Sample gradient(device, type, 1.3);
  const Sample weight(device, type, 1.7, {kWidth});
  const NormForward ours =
      norm_forward({input.given}, {.weight = weight.given, .epsilon = 0.01, .centred = false});
  const NormGradients of = norm_backward(ours.record, gradient.given);

  const at::Tensor inverse = input.exact.square().mean(1, /*keepdim=*/true).add(0.01).rsqrt();
  const at::Tensor unit = input.exact.mul(inverse);
  const at::Tensor of_unit = gradient.exact.mul(weight.exact);
  const at::Tensor along_unit = of_unit.mul(unit).mean(1, /*keepdim=*/true);
  expect_close("the output", ours.output, unit.mul(weight.exact), tolerance_of(type));
  expect_close("the input's gradient", of.input, of_unit.sub(unit.mul(along_unit)).mul(inverse),
               tolerance_of(type));
  expect_close("the weight's gradient", of.weight, gradient.exact.mul(unit).sum(0), tolerance_of(type));
}

void check_activations(c10::Device device, at::ScalarType type) {
  const Sample input(device, type, 0.7);
  const Sample factor(device, type, 1.1);
  const Sample gradient(device, type, 1.3);
  const Sample bias(device, type, 0.3, {kWidth});
  const at::Tensor x = input.exact.add(bias.exact);
  const at::Tensor of_curve = gradient.exact.mul(factor.exact);
  const std::tuple<Curve, at::Tensor, at::Tensor> references[] = {
      {Curve::kGelu, at::gelu(x), at::gelu_backward(of_curve, x)},
      {Curve::kTanhGelu, at::gelu(x, "tanh"), at::gelu_backward(of_curve, x, "tanh")},
      {Curve::kSilu, at::silu(x), at::silu_backward(of_curve, x)}};
  for (const auto& [curve, value, of_x] : references) {
    const Activation activation = {curve, input.given, bias.given, factor.given};
    const ActivationGradients of = activation_backward(activation, gradient.given);
    expect_close("the output", activation_forward(activation), value.mul(factor.exact), tolerance_of(type));
    expect_close("the input's gradient", of.input, of_x, tolerance_of(type));
    expect_close("the bias's gradient", of.bias, of_x.sum(0), tolerance_of(type));
    expect_close("the factor's gradient", of.factor, value.mul(gradient.exact), tolerance_of(type));
  }
}

void check_rotation(c10::Device device, at::ScalarType type) {
  constexpr std::int64_t kPairs = 20;
  const Sample input(device, type, 0.7, {kTokens, 4 * kPairs});
  const Sample angles(device, type, 1.1, {2, kTokens, kPairs});
  const at::Tensor heads = input.exact.view({kTokens, 2, 2, kPairs});
  const at::Tensor across = heads.flip(2).mul(angles.exact[1].view({kTokens, 1, 1, kPairs}));
  across.select(2, 0).neg_();
  const at::Tensor along = heads.mul(angles.exact[0].view({kTokens, 1, 1, kPairs}));
  expect_close("the output", rotate(input.given, angles.given, false), along.add(across), tolerance_of(type));
  expect_close("the gradient", rotate(input.given, angles.given, true), along.sub(across),
               tolerance_of(type));
}

void check_attention(at::ScalarType type) {
  // Two blocks of queries, and tiles of every size.
  const std::vector<std::int64_t> shape = {1, 1, 55, 53};
  const Sample query(c10::kCPU, type, 0.7, shape);
  const Sample key(c10::kCPU, type, 1.1, shape);
  const Sample value(c10::kCPU, type, 1.3, shape);
  const Sample gradient(c10::kCPU, type, 1.7, shape);
  const AttentionOperands operands = {query.given, key.given, value.given};
  const at::Tensor output = at::empty_like(query.given);
  const AttentionOperands of = {at::empty_like(output), at::empty_like(output), at::empty_like(output)};
  attention_forward(operands, {}, output);
  attention_backward(operands, {}, gradient.given, of);

  const at::Tensor weights = query.exact.matmul(key.exact.mT()).softmax(3);
  const at::Tensor terms = weights.mul(gradient.exact.matmul(value.exact.mT()));
  const at::Tensor of_scores = terms.sub(weights.mul(terms.sum(3, /*keepdim=*/true)));
  expect_close("the output", output, weights.matmul(value.exact), tolerance_of(type));
  expect_close("the queries' gradient", of.query, of_scores.matmul(key.exact), tolerance_of(type));
  expect_close("the keys' gradient", of.key, of_scores.mT().matmul(query.exact), tolerance_of(type));
  expect_close("the values' gradient", of.value, weights.mT().matmul(gradient.exact), tolerance_of(type));
}

/// The arrays of an optimizer's pass.
struct UpdateArrays {
  at::Tensor master, gradient, moments, compute;
  kernels::Update pass;

  UpdateArrays(c10::Device device, const kernels::Rule& rule)
      : master(copy_to(device, wave(0.3))),
        gradient(copy_to(device, wave(0.7))),
        moments(copy_to(device, at::arange(1, kernels::Rule::kMaxMoments + 1).outer(wave(1.1).abs()))),
        compute(at::empty_like(master, at::kBFloat16)),
        pass{.numel = kNumel,
             .rule = rule,
             .master = master.data_ptr<float>(),
             .gradient = gradient.data_ptr<float>(),
             .compute = compute.data_ptr(),
             .compute_type = kernels::Type::kBf16} {
    for (int i = 0; i < rule.moment_count; ++i) pass.moments[i] = moments[i].data_ptr<float>();
  }
};

/// Two steps, so that the second reads the codes that the first wrote.
void check_quantised_update(const Backend& backend, const UpdateArrays& ours, const UpdateArrays& portable) {
  using kernels::QuantisedBlock;
  const at::Tensor expected = at::zeros({QuantisedBlock::count(kNumel), QuantisedBlock::kWords}, at::kInt);
  const at::Tensor blocks = copy_to(ours.master.device(), expected);
  for (const std::uint64_t seed : {0x123456789abcdefULL, 0xfedcba987654321ULL}) {
    backend.update_quantised(ours.pass, {static_cast<QuantisedBlock*>(blocks.data_ptr()), 0, seed});
    kernels::cpu::kPortable.update_quantised(
        portable.pass, {static_cast<QuantisedBlock*>(expected.data_ptr()), 0, seed}, {0, kNumel});
  }
  expect_close("the 8-bit moments", blocks, expected, 0);
}

void check_matrix_update(const Backend& backend, const UpdateArrays& ours, const UpdateArrays& portable) {
  const auto data = [](const at::Tensor& tensor) { return static_cast<kernels::Bf16*>(tensor.data_ptr()); };
  const at::Tensor direction = at::empty_like(ours.compute);
  const at::Tensor expected = at::empty_like(portable.compute);
  backend.muon_direction(ours.pass, data(direction));
  kernels::cpu::kPortable.muon_direction(portable.pass, data(expected), {0, kNumel});
  expect_close("the direction", direction, expected, 0);
  backend.muon_update(ours.pass, data(direction));
  kernels::cpu::kPortable.muon_update(portable.pass, data(expected), {0, kNumel});
}

/// ATen lacks most optimizers, so the reference is the portable CPU kernel. tests/ops checks the formulas.
void check_update(c10::Device device, const kernels::Rule& rule) {
  const UpdateArrays ours(device, rule);
  const UpdateArrays portable(c10::kCPU, rule);
  const Operands operands("self-check", ours.master.device());
  if (kernels::optimizers()[rule.optimizer].name == "Lamb") {
    const at::Tensor sums = copy_to(device, at::zeros({2}, at::kDouble));
    operands.backend().add_lamb_norms(ours.pass, sums.data_ptr<double>());
    const double direction = kernels::cpu::kPortable.lamb_norms(portable.pass, {0, kNumel}).direction;
    expect_close("the master's norm", sums[0], portable.master.square().sum(), kRounding);
    expect_close("the update's norm", sums[1], at::full({}, direction, at::kDouble), kRounding);
  }
  operands.backend().update(ours.pass);
  kernels::cpu::kPortable.update(portable.pass, {0, kNumel});
  const kernels::Method method = kernels::optimizers()[rule.optimizer].method;
  if (method == kernels::Method::kQuantised) check_quantised_update(operands.backend(), ours, portable);
  if (method == kernels::Method::kOrthogonal) check_matrix_update(operands.backend(), ours, portable);
  expect_close("the master", ours.master, portable.master, kRounding);
  expect_close("the moments", ours.moments, portable.moments, kRounding);
  expect_close("the 16-bit weights", ours.compute, ours.master.cpu().to(at::kBFloat16), 0);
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
  constexpr std::pair<const char*, void (*)(c10::Device, at::ScalarType)> kKernels[] = {
      {"convert", check_convert},
      {"accumulate", check_accumulate},
      {"cross-entropy", check_cross_entropy},
      {"layer norm", check_layer_norm},
      {"RMS norm", check_rms_norm},
      {"activation", check_activations},
      {"rotation", check_rotation}};
  const c10::NoGradGuard no_grad;
  std::vector<KernelCheck> checks;
  for (const auto& [name, type] : kTypes) {
    for (const auto& [kernel, check] : kKernels) {
      checks.push_back(run(fmt::format("{} {}", kernel, name), std::bind_front(check, device, type)));
    }
    if (device.is_cpu()) {
      checks.push_back(run(fmt::format("matmul {}", name), std::bind_front(check_matmul, type)));
      checks.push_back(run(fmt::format("attention {}", name), std::bind_front(check_attention, type)));
    }
  }
  for (const kernels::Rule& rule : kernels::sample_rules()) {
    const std::string name(kernels::optimizers()[rule.optimizer].name);
    checks.push_back(run(name, std::bind_front(check_update, device, rule)));
  }
  return checks;
}

void require_kernels(c10::Device device) {
  if (device.is_cuda()) require_gpu(device);
  for (const KernelCheck& check : check_kernels(device)) {
    if (check.problem.empty()) continue;
    throw Error("the {} kernel disagrees with its reference on {}: {}. Run `shardrun doctor`", check.kernel,
                device.str(), check.problem);
  }
}

}  // namespace shardrun::ops
