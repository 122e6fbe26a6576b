#include <ATen/ops/conv1d.h>

#include "runtime/models/block.h"
#include "runtime/models/matmuls.h"

namespace shardrun::models {

BlockPtr convolution(Blueprint& blueprint, const std::string& name, const ConvolutionOptions& options) {
  const ParameterId weight = blueprint.add(
      {.parameter = {name + ".weight", {options.width, options.width / options.groups, options.kernel}},
       .origin = {.fill = Fill::kNormal, .deviation = blueprint.deviation()}});
  const ParameterId bias = blueprint.add({.parameter = {name + ".bias", {options.width}}, .decays = false});
  const auto forward = [=](const at::Tensor& input, const Pass& pass) {
    const c10::ScalarType type = matmul_type(input.device(), input.scalar_type());
    const at::Tensor channels =
        pass.pad(input).view({pass.rows, pass.length, -1}).transpose(1, 2).contiguous().to(type);
    const at::Tensor filters = pass[weight].to(type);
    const at::Tensor output = at::conv1d(channels, filters, pass[bias].to(type), /*stride=*/1,
                                         /*padding=*/options.kernel / 2, /*dilation=*/1, options.groups);
    return pass.pack(output.transpose(1, 2).contiguous().flatten(0, 1)).to(input.scalar_type());
  };
  const auto footprint = [](Extent& extent) {
    Extent inner = extent;
    inner.dtype = matmul_type(extent.device, extent.dtype);
    return Footprint{inner.bytes(), 5 * inner.bytes()};
  };
  return make_block(forward, footprint);
}

}  // namespace shardrun::models
