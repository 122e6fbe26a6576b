#include <map>

#include <ATen/ops/gelu.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/mish.h>
#include <ATen/ops/relu6.h>
#include <ATen/ops/silu.h>
#include <fmt/ranges.h>

#include "runtime/models/block.h"

namespace shardrun::models {
namespace {

using Tensor = at::Tensor;

struct Formula {
  Tensor (*apply)(const Tensor&);
  /// How many tensors autograd keeps for it, besides its output.
  std::int64_t kept = 1;
};

const std::map<std::string, Formula>& formulas() {
  constexpr Formula kGelu = {[](const Tensor& x) { return at::gelu(x); }};
  constexpr Formula kTanhGelu = {[](const Tensor& x) { return at::gelu(x, "tanh"); }};
  constexpr Formula kSilu = {[](const Tensor& x) { return at::silu(x); }};
  static const std::map<std::string, Formula> by_name = {
      {"gelu", kGelu},
      {"gelu_10", {[](const Tensor& x) { return at::gelu(x).clamp(-10, 10); }, 2}},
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

class Activation : public Block {
 public:
  explicit Activation(const Formula& formula) : formula_(formula) {}

  Tensor forward(const Tensor& input, const Pass& /*pass*/) const override { return formula_.apply(input); }

  Footprint footprint(Extent& extent) const override {
    // One that keeps nothing else still needs its output for the gradient.
    return {formula_.kept * extent.bytes(), (std::max<std::int64_t>(formula_.kept, 1) + 2) * extent.bytes()};
  }

 private:
  Formula formula_;
};

}  // namespace

BlockPtr activation(const std::string& name) { return std::make_shared<Activation>(formulas().at(name)); }

BlockPtr activation(const Settings& settings, const std::string& key) {
  const std::string name = settings.text(key);
  if (!formulas().contains(name)) {
    std::vector<std::string> names;
    for (const auto& [known, formula] : formulas()) names.push_back(known);
    settings.reject(key, fmt::format("use one of {}", fmt::join(names, ", ")));
  }
  return activation(name);
}

}  // namespace shardrun::models
