#include <utility>

#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>

#include "runtime/models/autograd.h"
#include "runtime/models/block.h"
#include "runtime/models/operators.h"

namespace shardrun::models {
namespace {

/// In 16 bits LibTorch's CPU kernel rounds the statistics to that type, and sums the parameters'
/// gradients over the tokens in it too, which loses most of a large batch.
bool needs_wide_sums(c10::Device device, c10::ScalarType dtype) {
  return device.is_cpu() && dtype != c10::kFloat;
}

Step with_wide_sums(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                    double epsilon) {
  // Given fp32 parameters, the kernel keeps fp32 statistics.
  const at::Tensor scale = weight.to(c10::kFloat);
  const at::Tensor shift = bias.defined() ? bias.to(c10::kFloat) : bias;
  const auto [output, mean, rstd] = at::native_layer_norm(input, {input.size(-1)}, scale, shift, epsilon);
  return {output, [input, scale, shift, mean, rstd, epsilon](const at::Tensor& gradient) {
            const std::int64_t width = input.size(-1);
            // Unlike the kernel, sum() accumulates in fp32.
            const auto over_tokens = [&](const at::Tensor& terms) {
              return terms.reshape({-1, width}).sum(0);
            };
            const at::Tensor of_weight =
                over_tokens(at::layer_norm(input, {width}, {}, {}, epsilon).mul_(gradient));
            const at::Tensor of_input = std::get<0>(at::native_layer_norm_backward(
                gradient.contiguous(), input, {width}, mean, rstd, scale, shift, {true, false, false}));
            std::vector results = {of_input, of_weight};
            if (shift.defined()) results.push_back(over_tokens(gradient));
            return results;
          }};
}

class LayerNorm : public Block {
 public:
  LayerNorm(ParameterId weight, ParameterId bias, double epsilon)
      : weight_(weight), bias_(bias), epsilon_(epsilon) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    return normalized(input, pass[weight_], pass[bias_], epsilon_);
  }

  Footprint footprint(Extent& extent) const override {
    const std::int64_t kept = extent.bytes() + 8 * extent.tokens;
    return {kept, kept + 2 * extent.bytes()};
  }

 private:
  ParameterId weight_;
  ParameterId bias_;
  double epsilon_;
};

/// Computed in fp32, but it keeps only the input as it came.
class RmsNorm : public Block {
 public:
  RmsNorm(ParameterId weight, double epsilon) : weight_(weight), epsilon_(epsilon) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    const at::Tensor& weight = pass[weight_];
    return differentiable({input, weight}, [&] {
      const at::Tensor scale = wide_copy(weight);
      const at::Tensor wide = wide_copy(input);
      const at::Tensor length = at::linalg_vector_norm(wide, 2, {1}, /*keepdim=*/true);
      const at::Tensor inverse = length.square().div_(input.size(1)).add_(epsilon_).rsqrt_();
      return Step{wide.mul_(inverse).mul_(scale).to(input.scalar_type()),
                  [input, scale, inverse](const at::Tensor& gradient) {
                    return gradients(input, scale, inverse, gradient);
                  }};
    });
  }

  Footprint footprint(Extent& extent) const override {
    const std::int64_t kept = extent.bytes() + 4 * extent.tokens;
    return {kept, kept + extent.bytes() + 12 * extent.numel()};
  }

 private:
  static at::Tensor wide_copy(const at::Tensor& tensor) {
    return tensor.to(c10::kFloat, /*non_blocking=*/false, /*copy=*/true);
  }

  static std::vector<at::Tensor> gradients(const at::Tensor& input, const at::Tensor& scale,
                                           const at::Tensor& inverse, const at::Tensor& gradient) {
    const at::Tensor unit = wide_copy(input).mul_(inverse);
    const at::Tensor wide = wide_copy(gradient);
    at::Tensor terms = wide.mul(unit);
    const at::Tensor of_weight = terms.sum(0);
    const at::Tensor along_unit = std::exchange(terms, {}).mv(scale).unsqueeze(1);
    wide.mul_(scale).addcmul_(unit, along_unit, -1.0 / input.size(1)).mul_(inverse);
    return {wide.to(input.scalar_type()), of_weight.to(input.scalar_type())};
  }

  ParameterId weight_;
  double epsilon_;
};

ParameterId add_scale(Blueprint& blueprint, const std::string& name, std::int64_t width) {
  return blueprint.add(
      {.parameter = {name + ".weight", {width}}, .decays = false, .origin = {.fill = Fill::kOnes}});
}

}  // namespace

at::Tensor normalized(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                      double epsilon) {
  if (!needs_wide_sums(input.device(), input.scalar_type())) {
    return at::layer_norm(input, {input.size(-1)}, weight, bias, epsilon);
  }
  return differentiable(defined_among({input, weight, bias}),
                        [&] { return with_wide_sums(input, weight, bias, epsilon); });
}

BlockPtr layer_norm(Blueprint& blueprint, const std::string& name, std::int64_t width, double epsilon) {
  const ParameterId weight = add_scale(blueprint, name, width);
  const ParameterId bias = blueprint.add({.parameter = {name + ".bias", {width}}, .decays = false});
  return std::make_shared<LayerNorm>(weight, bias, epsilon);
}

BlockPtr rms_norm(Blueprint& blueprint, const std::string& name, std::int64_t width, double epsilon) {
  return std::make_shared<RmsNorm>(add_scale(blueprint, name, width), epsilon);
}

}  // namespace shardrun::models
