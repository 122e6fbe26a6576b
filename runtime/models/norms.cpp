#include <utility>

#include <ATen/ops/layer_norm.h>
#include <ATen/ops/rms_norm.h>

#include "runtime/models/fusion.h"
#include "runtime/models/operators.h"

namespace shardrun::models {
namespace {

/// Without a shift, it is an RMS norm.
class Norm : public FusingBlock {
 public:
  Norm(ParameterId weight, std::optional<ParameterId> shift, double epsilon)
      : weight_(weight), shift_(shift), epsilon_(epsilon) {}

  Deferred extend(Deferred input, const Pass& pass) const override {
    return {normalized(std::move(input),
                       {pass[weight_], pass[shift_], epsilon_, /*centred=*/shift_.has_value()})};
  }

  Footprint footprint(Extent& extent) const override {
    const std::int64_t kept = extent.bytes() + 8 * extent.tokens;
    return {kept, kept + 2 * extent.bytes() + 2 * band_bytes(extent)};
  }

 private:
  ParameterId weight_;
  std::optional<ParameterId> shift_;
  double epsilon_;
};

ParameterId add_scale(Blueprint& blueprint, const std::string& name, std::int64_t width) {
  return blueprint.add(
      {.parameter = {name + ".weight", {width}}, .decays = false, .origin = {.fill = Fill::kOnes}});
}

}  // namespace

at::Tensor normalized(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                      double epsilon) {
  if (!has_kernels(input)) return at::layer_norm(input, {input.size(-1)}, weight, bias, epsilon);
  return normalized({input}, {weight, bias, epsilon});
}

at::Tensor rms_normalized(const at::Tensor& input, const at::Tensor& weight, double epsilon) {
  if (!has_kernels(input)) return at::rms_norm(input, {input.size(-1)}, weight, epsilon);
  return normalized({input}, {.weight = weight, .epsilon = epsilon, .centred = false});
}

BlockPtr layer_norm(Blueprint& blueprint, const std::string& name, std::int64_t width, double epsilon) {
  const ParameterId weight = add_scale(blueprint, name, width);
  const ParameterId bias = blueprint.add({.parameter = {name + ".bias", {width}}, .decays = false});
  return std::make_shared<Norm>(weight, bias, epsilon);
}

BlockPtr rms_norm(Blueprint& blueprint, const std::string& name, std::int64_t width, double epsilon) {
  return std::make_shared<Norm>(add_scale(blueprint, name, width), std::nullopt, epsilon);
}

}  // namespace shardrun::models
