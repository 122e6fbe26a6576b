#include <cmath>

#include <ATen/ops/celu.h>
#include <ATen/ops/elu.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/mish.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>

#include "runtime/models/operators.h"
#include "runtime/onnx/operators/call.h"

namespace shardrun::onnx {
namespace {

using Unary = at::Tensor (at::Tensor::*)() const;
using Binary = at::Tensor (at::Tensor::*)(const at::Tensor&) const;

bool is_host_scalar(const at::Tensor& tensor) {
  return tensor.dim() == 0 && tensor.is_cpu() && !tensor.requires_grad();
}

/// One that fp16 neither overflows on nor rounds to nothing.
bool is_everyday_scalar(const at::Tensor& tensor) {
  if (!is_host_scalar(tensor)) return false;
  const double size = std::abs(tensor.item<double>());
  return size == 0 || (size >= 1e-4 && size < 1e4);
}

/// See Note [One precision policy].
Tensors operands(const at::Tensor& left, const at::Tensor& right) {
  const bool stay = is_narrow(left) == is_narrow(right) || is_everyday_scalar(is_narrow(left) ? right : left);
  return stay ? Tensors{left, right} : alike({left, right});
}

template <Unary kFunction>
at::Tensor unary(const Call& call) {
  return (call[0].*kFunction)();
}

template <Unary kFunction>
at::Tensor wide_unary(const Call& call) {
  return (wide(call[0]).*kFunction)();
}

template <Binary kFunction>
at::Tensor binary(const Call& call) {
  const Tensors both = operands(call[0], call[1]);
  return (both[0].*kFunction)(both[1]);
}

template <Binary kFunction>
at::Tensor comparison(const Call& call) {
  return (wide(call[0]).*kFunction)(wide(call[1]));
}

template <Binary kFunction>
at::Tensor extreme_of_inputs(const Call& call) {
  at::Tensor result = call[0];
  for (std::size_t i = 1; i < call.inputs.size(); ++i) {
    const Tensors both = alike({result, call[i]});
    result = (both[0].*kFunction)(both[1]);
  }
  return result;
}

at::Tensor sum_of_inputs(const Call& call) {
  at::Tensor result = call[0];
  for (std::size_t i = 1; i < call.inputs.size(); ++i) {
    const Tensors both = operands(result, call[i]);
    result = both[0].add(both[1]);
  }
  return result;
}

at::Tensor subtract(const Call& call) {
  const Tensors both = operands(call[0], call[1]);
  return both[0].sub(both[1]);
}

at::Tensor divide(const Call& call) {
  const Tensors both = operands(call[0], call[1]);
  return both[0].is_floating_point() ? both[0].div(both[1]) : both[0].div(both[1], "trunc");
}

at::Tensor power(const Call& call) {
  const at::Tensor base = wide(call[0]);
  const at::Tensor& exponent = call[1];
  return (is_host_scalar(exponent) ? base.pow(exponent.item()) : base.pow(wide(exponent)))
      .to(base.scalar_type());
}

at::Tensor modulo(const Call& call) {
  const Tensors both = alike({call[0], call[1]});
  return call.flag("fmod") ? both[0].fmod(both[1]) : both[0].remainder(both[1]);
}

at::Tensor where(const Call& call) {
  const Tensors both = operands(call[1], call[2]);
  return both[0].where(call[0], both[1]);
}

at::Tensor clip(const Call& call) {
  const auto bound = [&](std::size_t input, const char* attribute) -> std::optional<at::Tensor> {
    if (call.has(input)) return wide(call[input]);
    if (call.node.find(attribute) == nullptr) return std::nullopt;
    return call[0].new_full({}, call.number(attribute, 0), c10::kFloat);
  };
  const std::optional<at::Tensor> low = bound(1, "min");
  const std::optional<at::Tensor> high = bound(2, "max");
  return low || high ? wide(call[0]).clamp(low, high) : call[0];
}

at::Tensor cast(const at::Tensor& input, c10::ScalarType type) {
  if (!c10::isFloatingType(type)) return input.to(type);
  return input.is_floating_point() ? input : input.to(c10::kFloat);
}

at::Tensor is_infinite(const Call& call) {
  at::Tensor result = call[0].isinf();
  if (!call.flag("detect_negative", true)) result = result.logical_and(call[0].gt(0));
  return call.flag("detect_positive", true) ? result : result.logical_and(call[0].lt(0));
}

at::Tensor swish(const Call& call) {
  const double alpha = call.number("alpha", 1);
  return alpha == 1 ? at::silu(call[0]) : call[0].mul(call[0].mul(alpha).sigmoid());
}

at::Tensor gelu(const Call& call) {
  const std::string form = call.text("approximate", "none");
  if (form != "none" && form != "tanh") throw NodeError("its approximation is '{}', not none or tanh", form);
  return models::gelu(call[0], form == "tanh");
}

at::Tensor shrink(const Call& call) {
  const at::Tensor& input = call[0];
  return input.sub(input.sign(), call.number("bias", 0)).where(input.abs().gt(call.number("lambd", 0.5)), 0);
}

/// As in PyTorch, a node that is in training mode drops only while the model trains.
Tensors dropout(const Call& call) {
  const at::Tensor& input = call[0];
  const double ratio = call.has(1) ? call[1].item<double>() : 0.5;
  if (!(ratio >= 0 && ratio < 1)) throw NodeError("its ratio is {}, not from 0 to below 1", ratio);
  if (!call.mode.training || ratio == 0 || !call.has(2) || !call[2].item<bool>()) {
    return {input, input.new_ones({}, c10::kBool).expand(input.sizes())};
  }
  if (!call.wants(1)) return {models::dropped(input, ratio)};
  const at::Tensor factors = models::dropped(input.new_ones(input.sizes()), ratio);
  return {input.mul(factors), factors.ne(0)};
}

using T = at::Tensor;

constexpr Operator kElementwiseOperators[] = {
    {"Abs", unary<&T::abs>, kKeepsInputs},
    {"Acos", wide_unary<&T::acos>, kKeepsInputs},
    {"Acosh", wide_unary<&T::acosh>, kKeepsInputs},
    {"Add", sum_of_inputs, kTakesScalars},
    {"And", binary<&T::logical_and>, kDiscrete},
    {"Asin", wide_unary<&T::asin>, kKeepsInputs},
    {"Asinh", wide_unary<&T::asinh>, kKeepsInputs},
    {"Atan", wide_unary<&T::atan>, kKeepsInputs},
    {"Atanh", wide_unary<&T::atanh>, kKeepsInputs},
    {"BitwiseAnd", binary<&T::bitwise_and>, kDiscrete},
    {"BitwiseNot", unary<&T::bitwise_not>, kDiscrete},
    {"BitwiseOr", binary<&T::bitwise_or>, kDiscrete},
    {"BitwiseXor", binary<&T::bitwise_xor>, kDiscrete},
    {"Cast",
     [](const Call& c) { return cast(c[0], scalar_type(static_cast<DataType>(c.node.integer("to", 0)))); }},
    {"CastLike", [](const Call& c) { return cast(c[0], c[1].scalar_type()); }, kHostArguments},
    {"Ceil", unary<&T::ceil>},
    {"Celu", [](const Call& c) { return at::celu(c[0], c.number("alpha", 1)); }, kKeepsInputs},
    {"Clip", clip, kKeepsInputs},
    {"Cos", wide_unary<&T::cos>, kKeepsInputs},
    {"Cosh", wide_unary<&T::cosh>, kKeepsInputs},
    {"Div", divide, kTakesScalars | kKeepsInputs},
    {"Dropout", dropout, kRandom | kHostArguments},
    {"Elu", [](const Call& c) { return at::elu(c[0], c.number("alpha", 1)); }, kKeepsInputs},
    {"Equal", comparison<&T::eq>, kDiscrete},
    {"Erf", unary<&T::erf>, kKeepsInputs},
    {"Exp", wide_unary<&T::exp>, kKeepsOutput},
    {"Floor", unary<&T::floor>},
    {"Gelu", gelu, kKeepsInputs},
    {"Greater", comparison<&T::gt>, kDiscrete},
    {"GreaterOrEqual", comparison<&T::ge>, kDiscrete},
    {"HardSigmoid",
     [](const Call& c) { return c[0].mul(c.number("alpha", 0.2)).add(c.number("beta", 0.5)).clamp(0, 1); },
     kKeepsInputs},
    {"HardSwish", [](const Call& c) { return at::hardswish(c[0]); }, kKeepsInputs},
    {"IsInf", is_infinite, kDiscrete},
    {"IsNaN", unary<&T::isnan>, kDiscrete},
    {"LeakyRelu", [](const Call& c) { return at::leaky_relu(c[0], c.number("alpha", 0.01)); }, kKeepsInputs},
    {"Less", comparison<&T::lt>, kDiscrete},
    {"LessOrEqual", comparison<&T::le>, kDiscrete},
    {"Log", wide_unary<&T::log>, kKeepsInputs},
    {"Max", extreme_of_inputs<&T::maximum>, kKeepsInputs},
    {"Mean", [](const Call& c) { return sum_of_inputs(c).div(std::ssize(c.inputs)); }},
    {"Min", extreme_of_inputs<&T::minimum>, kKeepsInputs},
    {"Mish", [](const Call& c) { return at::mish(c[0]); }, kKeepsInputs},
    {"Mod", modulo},
    {"Mul", binary<&T::mul>, kTakesScalars | kKeepsInputs},
    {"Neg", unary<&T::neg>},
    {"Not", unary<&T::logical_not>, kDiscrete},
    {"Or", binary<&T::logical_or>, kDiscrete},
    {"PRelu", [](const Call& c) { return c[0].where(c[0].gt(0), c[0].mul(c[1])); }, kKeepsInputs},
    {"Pow", power, kTakesScalars | kKeepsInputs},
    {"Reciprocal", wide_unary<&T::reciprocal>, kKeepsOutput},
    {"Relu", unary<&T::relu>, kKeepsOutput},
    {"Round", unary<&T::round>},
    {"Selu",
     [](const Call& c) {
       return at::elu(c[0], c.number("alpha", 1.6732632423543772), c.number("gamma", 1.0507009873554805));
     },
     kKeepsInputs},
    {"Shrink", shrink},
    {"Sigmoid", unary<&T::sigmoid>, kKeepsOutput},
    {"Sign", unary<&T::sign>},
    {"Sin", wide_unary<&T::sin>, kKeepsInputs},
    {"Sinh", wide_unary<&T::sinh>, kKeepsInputs},
    {"Softplus", [](const Call& c) { return at::softplus(c[0]); }, kKeepsInputs},
    {"Softsign", [](const Call& c) { return c[0].div(c[0].abs().add(1)); }, kKeepsInputs},
    {"Sqrt", wide_unary<&T::sqrt>, kKeepsOutput},
    {"Sub", subtract, kTakesScalars},
    {"Sum", sum_of_inputs, kTakesScalars},
    {"Swish", swish, kKeepsInputs},
    {"Tan", wide_unary<&T::tan>, kKeepsOutput},
    {"Tanh", unary<&T::tanh>, kKeepsOutput},
    {"ThresholdedRelu", [](const Call& c) { return c[0].where(c[0].gt(c.number("alpha", 1)), 0); }},
    {"Where", where},
    {"Xor", binary<&T::logical_xor>, kDiscrete},
};

}  // namespace

std::span<const Operator> elementwise_operators() { return kElementwiseOperators; }

}  // namespace shardrun::onnx
