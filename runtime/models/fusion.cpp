#include "runtime/models/fusion.h"

#include <utility>

#include "kernels/token_passes.h"
#include "runtime/models/autograd.h"
#include "runtime/models/operators.h"

namespace shardrun::models {
namespace {

using at::Tensor;

/// Computes the deferred matmul, and leaves the bias to the kernel that comes next.
void multiply(Deferred& steps) {
  if (!steps.weight.defined()) return;
  steps.values = projected(steps.values, std::exchange(steps.weight, {}), {}, steps.transposed);
}

/// [rows, heads, tokens, width], laid out as [rows, tokens, heads, width].
Tensor new_heads_like(const Tensor& heads) {
  if (!heads.defined()) return {};
  const std::int64_t token = heads.size(1) * heads.size(3);
  return heads.new_empty_strided(heads.sizes(), {heads.size(2) * token, heads.size(3), token, 1});
}

}  // namespace

bool has_kernels(const Tensor& tensor) {
  const c10::ScalarType type = tensor.scalar_type();
  return type == c10::kFloat || type == c10::kBFloat16 || type == c10::kHalf;
}

Tensor materialize(Deferred steps) {
  if (steps.blends()) return normalized(std::move(steps), {});
  return steps.weight.defined() ? projected(steps.values, steps.weight, steps.bias, steps.transposed)
                                : steps.values;
}

Tensor normalized(Deferred input, const ops::Norm& norm) {
  multiply(input);
  // A node of its own, so that its gradient arrives after the norm's, in the reverse of the order of use.
  if (input.bias.defined() && norm.weight.defined()) input.bias = input.bias.alias();
  const ops::Blend blend = {input.values, input.bias,
                            ops::Dropout::draw(input.dropout, input.values.device()), input.residual};
  return differentiable(
      defined_among({blend.input, blend.bias, blend.residual, norm.weight, norm.shift}), [&] {
        ops::NormForward result = ops::norm_forward(blend, norm);
        return Step{
            std::move(result.output),
            [record = std::move(result.record), added = blend.residual.defined()](const Tensor& gradient) {
              const ops::NormGradients of = ops::norm_backward(record, gradient);
              return defined_among({of.input, of.bias, added ? of.residual : Tensor(), of.weight, of.shift});
            }};
      });
}

Tensor activated(Deferred input, ops::Curve curve, const Tensor& factor) {
  if (input.blends()) input = {materialize(std::move(input))};
  multiply(input);
  const ops::Activation activation = {curve, input.values, input.bias, factor};
  return differentiable(defined_among({activation.input, activation.bias, factor}), [&] {
    return Step{ops::activation_forward(activation), [activation](const Tensor& gradient) {
                  const ops::ActivationGradients of = ops::activation_backward(activation, gradient);
                  return defined_among({of.input, of.bias, of.factor});
                }};
  });
}

Tensor attended_on_cpu(const ops::AttentionOperands& operands, const ops::AttentionRules& rules) {
  const auto listed = [](const ops::AttentionOperands& all) {
    return defined_among({all.query, all.key, all.value, all.position_query, all.position_key});
  };
  const auto backward = [=](const Tensor& gradient) {
    const ops::AttentionOperands of = {
        new_heads_like(operands.query), new_heads_like(operands.key), new_heads_like(operands.value),
        new_heads_like(operands.position_query), new_heads_like(operands.position_key)};
    ops::attention_backward(operands, rules, gradient.stride(3) == 1 ? gradient : gradient.contiguous(), of);
    return listed(of);
  };
  return differentiable(listed(operands), [&] {
    const Tensor output = new_heads_like(operands.query);
    ops::attention_forward(operands, rules, output);
    return Step{output, backward};
  });
}

std::int64_t band_bytes(const Extent& extent) {
  return 4 * kernels::Tokens{extent.tokens}.bands() * extent.width;
}

}  // namespace shardrun::models
