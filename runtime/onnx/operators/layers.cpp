// Matmuls and normalisations.

#include <ATen/ops/einsum.h>

#include "runtime/models/operators.h"
#include "runtime/onnx/operators/call.h"
#include "runtime/onnx/operators/fused.h"

namespace shardrun::onnx {
namespace {

at::Tensor gemm(const Call& call) {
  const at::Tensor input = call.flag("transA") ? call[0].t() : call[0];
  const double alpha = call.number("alpha", 1);
  const double beta = call.number("beta", 1);
  const bool transposed = !call.flag("transB");
  if (alpha == 1 && beta == 1) return linear(input, call[1], call.optional(2), transposed, call.mode);
  const at::Tensor result = linear(input, call[1], {}, transposed, call.mode).mul(alpha);
  return call.has(2) ? result.add(call[2], beta) : result;
}

at::Tensor einsum(const Call& call) {
  Tensors operands;
  for (std::size_t i = 0; i < call.inputs.size(); ++i) operands.push_back(wide(call[i]));
  return at::einsum(call.text("equation", ""), operands);
}

struct Moments {
  at::Tensor mean;
  at::Tensor variance;
};

/// In fp32, with the axes kept. Uncentred, the mean is undefined and the variance is about zero.
Moments moments_of(const at::Tensor& input, c10::IntArrayRef axes, bool centred = true) {
  const at::Tensor values = wide(input);
  if (!centred) return {{}, values.square().mean(axes, true)};
  const at::Tensor mean = values.mean(axes, true);
  return {mean, values.sub(mean).square().mean(axes, true)};
}

at::Tensor standardized(const at::Tensor& input, const Moments& moments, double epsilon) {
  const at::Tensor centred = moments.mean.defined() ? wide(input).sub(moments.mean) : wide(input);
  return centred.mul(wide(moments.variance).add(epsilon).rsqrt());
}

at::Tensor affine(at::Tensor values, const at::Tensor& scale, const at::Tensor& bias) {
  if (scale.defined()) values = values.mul(wide(scale));
  if (bias.defined()) values = values.add(wide(bias));
  return is_narrow(scale) ? values.to(scale.scalar_type()) : values;
}

/// The inputs are the values, and optionally a scale and a bias.
at::Tensor normalize(const Call& call, const Shape& axes, bool centred) {
  const at::Tensor& input = call[0];
  const at::Tensor scale = call.optional(1);
  const at::Tensor bias = call.optional(2);
  const double epsilon = call.number("epsilon", 1e-5);
  const auto fits = [&](const at::Tensor& one) {
    return one.defined() && one.sizes().equals({input.size(-1)});
  };
  if (axes != Shape{input.dim() - 1} || !fits(scale) || (centred ? !fits(bias) : bias.defined())) {
    return affine(standardized(input, moments_of(input, axes, centred), epsilon), scale, bias);
  }
  const Tensors all = alike({input, scale, bias});
  return models::normalized(all[0], all[1], all[2], epsilon).to(scale.scalar_type());
}

Tensors layer_norm(const Call& call) {
  const Shape axes = axes_from(call.axis(-1), call[0].dim());
  const at::Tensor result = normalize(call, axes, /*centred=*/true);
  if (!call.wants(1) && !call.wants(2)) return {result};
  const Moments moments = moments_of(call[0], axes);
  return {result, moments.mean, moments.variance.add(call.number("epsilon", 1e-5)).rsqrt()};
}

/// A vector, shaped to run along the second axis of the call's first input.
at::Tensor by_channel(const Call& call, std::size_t input) {
  Shape shape(std::max<std::int64_t>(call[0].dim() - 1, 1), 1);
  shape[0] = -1;
  return call[input].reshape(shape);
}

Tensors batch_norm(const Call& call) {
  const bool from_batch = call.flag("training_mode");
  Shape axes = axes_from(2, call[0].dim());
  axes.push_back(0);
  const Moments moments =
      from_batch ? moments_of(call[0], axes) : Moments{by_channel(call, 3), by_channel(call, 4)};
  const at::Tensor result = affine(standardized(call[0], moments, call.number("epsilon", 1e-5)),
                                   by_channel(call, 1), by_channel(call, 2));
  if (!from_batch) return {result};
  const double momentum = call.number("momentum", 0.9);
  return {result, moments.mean.flatten().lerp(wide(call[3]), momentum),
          moments.variance.flatten().lerp(wide(call[4]), momentum)};
}

at::Tensor group_norm(const Call& call, std::int64_t groups) {
  const at::Tensor grouped = call[0].reshape({call[0].size(0), groups, -1});
  const at::Tensor values = standardized(grouped, moments_of(grouped, {2}), call.number("epsilon", 1e-5));
  // Before opset 21, a group has one scale and one bias.
  if (call[1].numel() == groups) {
    return affine(values, call[1].reshape({-1, 1}), call[2].reshape({-1, 1})).reshape(call[0].sizes());
  }
  return affine(values.reshape(call[0].sizes()), by_channel(call, 1), by_channel(call, 2));
}

constexpr Operator kLayerOperators[] = {
    {"BatchNormalization", batch_norm, kKeepsInputs},
    {"Einsum", einsum, kKeepsInputs},
    {"Gemm", gemm, kKeepsInputs},
    {"GroupNormalization", [](const Call& c) { return group_norm(c, c.node.integer("num_groups", 1)); },
     kKeepsInputs},
    {"InstanceNormalization", [](const Call& c) { return group_norm(c, c[0].size(1)); }, kKeepsInputs},
    {"LayerNormalization", layer_norm, kKeepsInputs},
    {"MatMul", [](const Call& c) { return mixed_matmul(c[0], c[1]); }, kKeepsInputs},
    {"RMSNormalization", [](const Call& c) { return normalize(c, axes_from(c.axis(-1), c[0].dim()), false); },
     kKeepsInputs},
    {kLinear,
     [](const Call& c) {
       return linear(c[0], c[1], c.optional(2), c.flag("transposed"), c.mode, c.flag("logits"));
     },
     kKeepsInputs},
    {kNorm, [](const Call& c) { return normalize(c, {c.axis(-1)}, c.flag("centred")); }, kKeepsInputs},
};

}  // namespace

std::span<const Operator> layer_operators() { return kLayerOperators; }

}  // namespace shardrun::onnx
