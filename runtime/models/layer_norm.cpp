#include <ATen/ops/layer_norm.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>

#include "runtime/models/autograd.h"
#include "runtime/models/block.h"

namespace shardrun::models {
namespace {

/// In 16 bits LibTorch's CPU kernel rounds the statistics to that type, and sums the parameters'
/// gradients over the tokens in it too, which loses most of a large batch.
bool needs_wide_sums(c10::Device device, c10::ScalarType dtype) {
  return device.is_cpu() && dtype != c10::kFloat;
}

class LayerNorm : public Block {
 public:
  LayerNorm(ParameterId weight, ParameterId bias, double epsilon)
      : weight_(weight), bias_(bias), epsilon_(epsilon) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    const at::Tensor& weight = pass[weight_];
    const at::Tensor& bias = pass[bias_];
    if (!needs_wide_sums(input.device(), input.scalar_type())) {
      return at::layer_norm(input, {input.size(1)}, weight, bias, epsilon_);
    }
    return differentiable({input, weight, bias}, [&] { return with_wide_sums(input, weight, bias); });
  }

  Footprint footprint(Extent& extent) const override {
    const std::int64_t kept = extent.bytes() + 8 * extent.tokens;
    return {kept, kept + 2 * extent.bytes()};
  }

 private:
  Step with_wide_sums(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias) const {
    // Given fp32 parameters, the kernel keeps fp32 statistics.
    const at::Tensor scale = weight.to(c10::kFloat);
    const at::Tensor shift = bias.to(c10::kFloat);
    const auto [output, mean, rstd] = at::native_layer_norm(input, {input.size(1)}, scale, shift, epsilon_);
    return {output, [input, scale, shift, mean, rstd, epsilon = epsilon_](const at::Tensor& gradient) {
              const std::int64_t width = input.size(1);
              // Unlike the kernel, sum() accumulates in fp32.
              const at::Tensor of_weight =
                  at::layer_norm(input, {width}, {}, {}, epsilon).mul_(gradient).sum(0);
              const at::Tensor of_input = std::get<0>(at::native_layer_norm_backward(
                  gradient.contiguous(), input, {width}, mean, rstd, scale, shift, {true, false, false}));
              return std::vector{of_input, of_weight, gradient.sum(0)};
            }};
  }

  ParameterId weight_;
  ParameterId bias_;
  double epsilon_;
};

}  // namespace

BlockPtr layer_norm(Blueprint& blueprint, const std::string& name, std::int64_t width, double epsilon) {
  const ParameterId weight = blueprint.add(
      {.parameter = {name + ".weight", {width}}, .decays = false, .origin = {.fill = Fill::kOnes}});
  const ParameterId bias = blueprint.add({.parameter = {name + ".bias", {width}}, .decays = false});
  return std::make_shared<LayerNorm>(weight, bias, epsilon);
}

}  // namespace shardrun::models
