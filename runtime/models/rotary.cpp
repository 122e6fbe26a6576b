// Rotary position embeddings. A head's first half of columns pairs with its second.

#include <utility>

#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>

#include "runtime/models/autograd.h"
#include "runtime/models/block.h"
#include "runtime/ops/tokens.h"

namespace shardrun::models {
namespace {

class RotaryAngles : public Block {
 public:
  explicit RotaryAngles(Rotation rotation) : rotation_(std::move(rotation)) {}

  /// The cosines and the sines: [2, tokens, pairs].
  at::Tensor forward(const at::Tensor& /*input*/, const Pass& pass) const override {
    const at::Tensor frequencies = upload(rotation_.frequencies(pass.length), pass.device());
    const at::Tensor columns = pass.pack(at::arange(pass.length, frequencies.options()).repeat({pass.rows}));
    const at::Tensor angles = columns.unsqueeze(1).mul(frequencies);
    return at::stack({angles.cos(), angles.sin()}).mul_(rotation_.amplitude).to(pass.dtype());
  }

  Footprint footprint(Extent& extent) const override {
    extent.width = 2 * std::ssize(rotation_.frequencies(extent.length));
    return {};
  }

 private:
  Rotation rotation_;
};

class Rotary : public Block {
 public:
  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    return differentiable({input}, [&] {
      return Step{ops::rotate(input, pass.side, /*back=*/false),
                  [angles = pass.side](const at::Tensor& gradient) {
                    return std::vector{ops::rotate(gradient, angles, /*back=*/true)};
                  }};
    });
  }

  Footprint footprint(Extent& extent) const override { return {0, 2 * extent.bytes()}; }
};

}  // namespace

BlockPtr rotary_angles(Rotation rotation) { return std::make_shared<RotaryAngles>(std::move(rotation)); }

BlockPtr rotary() { return std::make_shared<Rotary>(); }

}  // namespace shardrun::models
