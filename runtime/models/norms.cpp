#include <utility>

#include <ATen/ops/layer_norm.h>
#include <ATen/ops/rms_norm.h>

#include "runtime/models/fusion.h"
#include "runtime/models/operators.h"

namespace shardrun::models {
namespace {

/// Unless it is `centred`, it is an RMS norm, which has no bias.
BlockPtr norm_block(Blueprint& blueprint, const std::string& name, std::int64_t width, double epsilon,
                    bool centred) {
  const ParameterId weight = blueprint.add(
      {.parameter = {name + ".weight", {width}}, .decays = false, .origin = {.fill = Fill::kOnes}});
  std::optional<ParameterId> bias;
  if (centred) bias = blueprint.add({.parameter = {name + ".bias", {width}}, .decays = false});
  const auto extend = [=](Deferred input, const Pass& pass) {
    return Deferred{normalized(std::move(input), {pass[weight], pass[bias], epsilon, centred})};
  };
  const auto footprint = [](Extent& extent) {
    const std::int64_t kept = extent.bytes() + 8 * extent.tokens;
    return Footprint{kept, kept + 2 * extent.bytes() + 2 * band_bytes(extent)};
  };
  return make_fusing_block({extend, footprint});
}

}  // namespace

at::Tensor normalized(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                      double epsilon) {
  if (has_kernels(input)) return normalized({input}, {weight, bias, epsilon, /*centred=*/bias.defined()});
  return bias.defined() ? at::layer_norm(input, {input.size(-1)}, weight, bias, epsilon)
                        : at::rms_norm(input, {input.size(-1)}, weight, epsilon);
}

BlockPtr layer_norm(Blueprint& blueprint, const std::string& name, std::int64_t width, double epsilon) {
  return norm_block(blueprint, name, width, epsilon, /*centred=*/true);
}

BlockPtr rms_norm(Blueprint& blueprint, const std::string& name, std::int64_t width, double epsilon) {
  return norm_block(blueprint, name, width, epsilon, /*centred=*/false);
}

}  // namespace shardrun::models
