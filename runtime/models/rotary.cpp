// Rotary position embeddings. A head's first half of columns pairs with its second.

#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>

#include "runtime/models/autograd.h"
#include "runtime/models/block.h"

namespace shardrun::models {

/// Gives the cosines and the sines: [2, tokens, pairs].
BlockPtr rotary_angles(const Rotation& rotation) {
  const auto forward = [=](const at::Tensor& /*input*/, const Pass& pass) {
    const at::Tensor frequencies = upload(rotation.frequencies(pass.length), pass.device());
    const at::Tensor columns = pass.pack(at::arange(pass.length, frequencies.options()).repeat({pass.rows}));
    const at::Tensor angles = columns.unsqueeze(1).mul(frequencies);
    return at::stack({angles.cos(), angles.sin()}).mul_(rotation.amplitude).to(pass.dtype());
  };
  const auto footprint = [=](Extent& extent) {
    extent.width = 2 * std::ssize(rotation.frequencies(extent.length));
    return Footprint();
  };
  return make_block(forward, footprint);
}

BlockPtr rotary() {
  const auto forward = [](const at::Tensor& input, const Pass& pass) {
    const auto backward = [angles = pass.side](const at::Tensor& gradient) {
      return std::vector{ops::rotate(gradient, angles, /*back=*/true)};
    };
    return differentiable({input},
                          [&] { return Step{ops::rotate(input, pass.side, /*back=*/false), backward}; });
  };
  return make_block(forward, [](Extent& extent) { return Footprint{0, 2 * extent.bytes()}; });
}

}  // namespace shardrun::models
