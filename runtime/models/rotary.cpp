// Rotary position embeddings. A head's first half of columns pairs with its second.

#include <utility>

#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>

#include "runtime/models/autograd.h"
#include "runtime/models/block.h"

namespace shardrun::models {
namespace {

class RotaryAngles : public Block {
 public:
  explicit RotaryAngles(Rotation rotation) : rotation_(std::move(rotation)) {}

  /// The cosines and the sines: [2, length, 1, pairs].
  at::Tensor forward(const at::Tensor& /*input*/, const Pass& pass) const override {
    const at::Tensor frequencies = upload(rotation_.frequencies(pass.length), pass.device());
    const at::Tensor angles =
        at::arange(pass.length, frequencies.options()).view({-1, 1, 1}).mul(frequencies);
    return at::stack({angles.cos(), angles.sin()}).mul_(rotation_.amplitude).to(pass.dtype());
  }

  Footprint footprint(Extent& extent) const override {
    extent.tokens = extent.length;
    extent.width = 2 * std::ssize(rotation_.frequencies(extent.length));
    return {};
  }

 private:
  Rotation rotation_;
};

/// `direction` is 1, or -1 to turn back.
at::Tensor turned(const at::Tensor& input, const at::Tensor& angles, std::int64_t rows, int direction) {
  const at::Tensor halves = input.reshape({rows, angles.size(1), -1, 2, angles.size(3)});
  const at::Tensor sines = angles[1];
  const at::Tensor output = halves.mul(angles[0].unsqueeze(2));
  output.select(3, 0).addcmul_(halves.select(3, 1), sines, -direction);
  output.select(3, 1).addcmul_(halves.select(3, 0), sines, direction);
  return output.reshape(input.sizes());
}

class Rotary : public Block {
 public:
  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    return differentiable({input}, [&] {
      return Step{turned(input, pass.side, pass.rows, 1),
                  [angles = pass.side, rows = pass.rows](const at::Tensor& gradient) {
                    return std::vector{turned(gradient, angles, rows, -1)};
                  }};
    });
  }

  Footprint footprint(Extent& extent) const override { return {0, 2 * extent.bytes()}; }
};

}  // namespace

BlockPtr rotary_angles(Rotation rotation) { return std::make_shared<RotaryAngles>(std::move(rotation)); }

BlockPtr rotary() { return std::make_shared<Rotary>(); }

}  // namespace shardrun::models
