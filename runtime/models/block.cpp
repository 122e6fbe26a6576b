#include "runtime/models/block.h"

#include <utility>

#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>
#include <fmt/ranges.h>

#include "runtime/base/error.h"
#include "runtime/models/autograd.h"

namespace shardrun::models {

at::Tensor Pass::pad(const at::Tensor& tokens) const {
  if (!is_packed()) return tokens;
  std::vector<std::int64_t> shape = tokens.sizes().vec();
  shape.front() = rows * length;
  // index_copy_() would keep the tokens for its backward pass.
  return differentiable({tokens}, [&] {
    return Step{tokens.new_zeros(shape).index_copy_(0, positions, tokens),
                [real = positions](const at::Tensor& gradient) {
                  return std::vector{gradient.index_select(0, real)};
                }};
  });
}

at::Tensor Pass::pack(const at::Tensor& padded) const {
  return is_packed() ? padded.index_select(0, positions) : padded;
}

BlockPtr make_block(std::function<at::Tensor(const at::Tensor&, const Pass&)> forward,
                    decltype(Block::footprint) footprint) {
  const auto extend = [forward = std::move(forward)](Deferred input, const Pass& pass) {
    // A statement of its own, so that what was deferred is freed before forward() runs.
    const at::Tensor values = materialize(std::move(input));
    return Deferred{forward(values, pass)};
  };
  return make_fusing_block({extend, std::move(footprint)});
}

BlockPtr make_fusing_block(Block block) { return std::make_shared<Block>(std::move(block)); }

at::Tensor without_values(c10::IntArrayRef shape, c10::Device device, c10::ScalarType dtype) {
  if (std::uint64_t numel = 0; c10::safe_multiplies_u64(shape, &numel) || numel > INT64_MAX) {
    throw InputError("a parameter has the shape {}, which cannot fit in any memory; check the model's sizes",
                     shape.vec());
  }
  at::Tensor tensor = at::empty({0}, at::TensorOptions(dtype).device(device));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  tensor.set_requires_grad(true);
  return tensor;
}

}  // namespace shardrun::models
