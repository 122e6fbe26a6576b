#include <map>
#include <optional>
#include <ranges>
#include <utility>

#include <ATen/ops/gelu.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/mish.h>
#include <ATen/ops/relu6.h>
#include <fmt/ranges.h>

#include "runtime/models/fusion.h"
#include "runtime/models/operators.h"

namespace shardrun::models {
namespace {

using at::Tensor;

struct Formula {
  Tensor (*apply)(const Tensor&) = nullptr;
  /// How many tensors autograd keeps for it, besides its output.
  std::int64_t kept = 1;
  /// In place of `apply`, where there is a fused kernel.
  std::optional<ops::Curve> curve;
};

const std::map<std::string, Formula>& formulas() {
  constexpr Formula kGelu = {.curve = ops::Curve::kGelu};
  constexpr Formula kTanhGelu = {.curve = ops::Curve::kTanhGelu};
  constexpr Formula kSilu = {.curve = ops::Curve::kSilu};
  static const std::map<std::string, Formula> by_name = {
      {"gelu", kGelu},
      {"gelu_10", {[](const Tensor& x) { return gelu(x, /*approximate=*/false).clamp(-10, 10); }, 2}},
      {"gelu_accurate", kTanhGelu},
      {"gelu_fast", kTanhGelu},
      {"gelu_new", kTanhGelu},
      {"gelu_python", kGelu},
      {"gelu_python_tanh", kTanhGelu},
      {"gelu_pytorch_tanh", kTanhGelu},
      {"hardswish", {[](const Tensor& x) { return at::hardswish(x); }}},
      {"leaky_relu", {[](const Tensor& x) { return at::leaky_relu(x); }}},
      {"linear", {[](const Tensor& x) { return x; }, 0}},
      {"mish", {[](const Tensor& x) { return at::mish(x); }}},
      {"quick_gelu", {[](const Tensor& x) { return x.mul(x.mul(1.702).sigmoid()); }, 2}},
      {"relu", {[](const Tensor& x) { return x.relu(); }, 0}},
      {"relu2", {[](const Tensor& x) { return x.relu().square(); }}},
      {"relu6", {[](const Tensor& x) { return at::relu6(x); }}},
      {"sigmoid", {[](const Tensor& x) { return x.sigmoid(); }, 0}},
      {"silu", kSilu},
      {"swish", kSilu},
      {"tanh", {[](const Tensor& x) { return x.tanh(); }, 0}},
  };
  return by_name;
}

}  // namespace

Tensor gelu(const Tensor& input, bool approximate) {
  if (!has_kernels(input)) return at::gelu(input, approximate ? "tanh" : "none");
  return activated({input}, approximate ? ops::Curve::kTanhGelu : ops::Curve::kGelu);
}

BlockPtr gated(const GatedParts& parts) {
  const std::optional<ops::Curve> curve = parts.activation->curve;
  const auto forward = [=](const Tensor& input, const Pass& pass) {
    Tensor gate = parts.gate->forward(input, pass);
    if (curve) return activated({gate}, *curve, parts.value->forward(input, pass));
    gate = parts.activation->forward(gate, pass);
    return gate.mul(parts.value->forward(input, pass));
  };
  const auto footprint = [=](Extent& extent) {
    const Footprint projection = parts.gate->footprint(extent);
    const Footprint activation = curve ? Footprint() : parts.activation->footprint(extent);
    extent.widest = std::max(extent.widest, projection.kept + 3 * extent.bytes());
    // The product keeps both its factors, and makes a gradient for each.
    return projection.then(activation).then({2 * extent.bytes(), 5 * extent.bytes()});
  };
  return make_block(forward, footprint);
}

BlockPtr activation(const std::string& name) {
  const Formula formula = formulas().at(name);
  const auto extend = [=](Deferred input, const Pass& /*pass*/) -> Deferred {
    if (formula.curve) return {activated(std::move(input), *formula.curve)};
    return {formula.apply(materialize(std::move(input)))};
  };
  const auto footprint = [=](Extent& extent) {
    // An activation that keeps no other tensor still needs its output for the gradient.
    const std::int64_t peak = (std::max<std::int64_t>(formula.kept, 1) + 2) * extent.bytes();
    return Footprint{formula.kept * extent.bytes(), peak + (formula.curve ? band_bytes(extent) : 0)};
  };
  return make_fusing_block({extend, footprint, formula.curve});
}

BlockPtr activation(const Settings& settings, const std::string& key) {
  const std::string name = settings.text(key);
  if (!formulas().contains(name)) {
    settings.lack(key, fmt::format("use one of {}", fmt::join(std::views::keys(formulas()), ", ")));
  }
  return activation(name);
}

}  // namespace shardrun::models
