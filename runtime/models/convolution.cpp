#include <ATen/ops/conv1d.h>

#include "runtime/models/block.h"
#include "runtime/models/matmuls.h"

namespace shardrun::models {
namespace {

class Convolution : public Block {
 public:
  Convolution(ParameterId weight, ParameterId bias, const ConvolutionOptions& options)
      : weight_(weight), bias_(bias), options_(options) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    const c10::ScalarType type = matmul_type(input.device(), input.scalar_type());
    const at::Tensor channels =
        pass.pad(input).view({pass.rows, pass.length, -1}).transpose(1, 2).contiguous().to(type);
    const at::Tensor weight = pass[weight_].to(type);
    const at::Tensor output = at::conv1d(channels, weight, pass[bias_].to(type), /*stride=*/1,
                                         /*padding=*/options_.kernel / 2, /*dilation=*/1, options_.groups);
    return pass.pack(output.transpose(1, 2).contiguous().flatten(0, 1)).to(input.scalar_type());
  }

  Footprint footprint(Extent& extent) const override {
    Extent inner = extent;
    inner.dtype = matmul_type(extent.device, extent.dtype);
    return {inner.bytes(), 5 * inner.bytes()};
  }

 private:
  ParameterId weight_;
  ParameterId bias_;
  ConvolutionOptions options_;
};

}  // namespace

BlockPtr convolution(Blueprint& blueprint, const std::string& name, const ConvolutionOptions& options) {
  const ParameterId weight = blueprint.add(
      {.parameter = {name + ".weight", {options.width, options.width / options.groups, options.kernel}},
       .origin = {.fill = Fill::kNormal, .deviation = blueprint.deviation()}});
  const ParameterId bias = blueprint.add({.parameter = {name + ".bias", {options.width}}, .decays = false});
  return std::make_shared<Convolution>(weight, bias, options);
}

}  // namespace shardrun::models
