#include <limits>
#include <utility>

#include <ATen/ops/full.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include "runtime/models/block.h"
#include "runtime/models/products.h"

namespace shardrun::models {
namespace {

/// Each [rows, heads, length, head width].
struct Heads {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
};

struct Visibility {
  /// Added to the scores.
  at::Tensor mask;
  /// The queries that may see no key. They are unmasked, to keep NaNs out, and their result is zeroed.
  at::Tensor blind;
};

constexpr float kHidden = -std::numeric_limits<float>::infinity();

class Attention : public Block {
 public:
  Attention(std::vector<BlockPtr> projections, const AttentionOptions& options)
      : projections_(std::move(projections)), dropout_(dropout(options.dropout)), options_(options) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    const bool unfused = is_unfused(input.device(), pass.training);
    const c10::ScalarType type = inner_type(input.device(), input.scalar_type(), unfused);
    const Visibility visibility = visibility_in(pass, input.options().dtype(type), unfused);
    at::Tensor mixed = unfused ? step_by_step(project(input, pass, type), visibility.mask, pass)
                               : fused(project(input, pass, type), visibility.mask, pass);
    if (visibility.blind.defined()) mixed = mixed.masked_fill(visibility.blind, 0);
    return mixed.transpose(1, 2).flatten(2).flatten(0, 1).to(input.scalar_type());
  }

  Footprint footprint(Extent& extent) const override {
    const Extent input = extent;
    const Footprint projection = projections_.front()->footprint(extent);
    if (projections_.size() == 1) extent.width /= 3;
    const bool unfused = is_unfused(extent.device, /*training=*/true);
    Extent inner = extent;
    inner.dtype = inner_type(extent.device, extent.dtype, unfused);
    const std::int64_t operands = input.bytes() + 3 * inner.bytes();

    Footprint mixing;
    if (unfused) {
      Extent scores = inner;
      scores.width = options_.heads * extent.length;
      // The probabilities are kept before and after dropout, and their gradient joins them.
      mixing.kept = operands + 2 * scores.bytes();
      mixing.peak = mixing.kept + scores.bytes() + 2 * inner.bytes();
    } else {
      // The kernel keeps its output too, but so does the next block, unless the types differ.
      const std::int64_t log_sums = 4 * extent.tokens * options_.heads;
      mixing.kept = operands + log_sums + (inner.dtype == extent.dtype ? 0 : inner.bytes());
      mixing.peak = operands + log_sums + 5 * inner.bytes();
    }
    return {mixing.kept, std::max(mixing.peak, projection.peak)};
  }

 private:
  /// LibTorch's fused CPU kernel has no dropout, and its fallback works in fp32 with slow random numbers.
  bool is_unfused(c10::Device device, bool training) const {
    return device.is_cpu() && training && options_.dropout > 0;
  }

  /// The fused kernels keep their scores in fp32 in any case.
  c10::ScalarType inner_type(c10::Device device, c10::ScalarType dtype, bool unfused) const {
    return unfused && options_.upcast ? c10::kFloat : product_type(device, dtype);
  }

  Heads project(const at::Tensor& input, const Pass& pass, c10::ScalarType type) const {
    std::vector<at::Tensor> parts;
    parts.reserve(projections_.size());
    for (const BlockPtr& projection : projections_)
      parts.push_back(projection->forward(input, pass).to(type));
    if (parts.size() == 1) parts = parts[0].chunk(3, 1);
    for (at::Tensor& part : parts) {
      part =
          part.view({pass.rows, pass.length, options_.heads, part.size(1) / options_.heads}).transpose(1, 2);
    }
    return {parts[0], parts[1], parts[2]};
  }

  Visibility visibility_in(const Pass& pass, const at::TensorOptions& type, bool unfused) const {
    const auto future = [&] { return at::full({pass.length, pass.length}, kHidden, type).triu_(1); };
    if (pass.plain_padding) {
      // No token that matters to a causal model sees any padding, and the fused kernels hide the future.
      if (options_.causal) return {.mask = unfused ? future() : at::Tensor()};
      return {.mask = pass.key_mask.defined() ? pass.key_mask.to(type) : at::Tensor()};
    }
    const at::Tensor mask = options_.causal ? pass.key_mask.to(type).add(future()) : pass.key_mask.to(type);
    const at::Tensor blind = mask.eq(kHidden).all(-1, /*keepdim=*/true);
    return {mask.masked_fill(blind, 0), blind};
  }

  at::Tensor fused(const Heads& heads, const at::Tensor& mask, const Pass& pass) const {
    return at::scaled_dot_product_attention(
        heads.query, heads.key, heads.value, mask.defined() ? std::optional(mask) : std::nullopt,
        pass.training ? options_.dropout : 0, options_.causal && !mask.defined(), options_.scale);
  }

  at::Tensor step_by_step(Heads heads, const at::Tensor& mask, const Pass& pass) const {
    // Scaling the queries first keeps fp16 scores in range. The copies free the projections' outputs.
    heads = {heads.query.contiguous().mul(options_.scale), heads.key.contiguous(), heads.value.contiguous()};
    at::Tensor weights = heads.query.matmul(heads.key.transpose(2, 3));
    if (mask.defined()) weights.add_(mask);
    weights = weights.softmax(-1);
    return dropout_->forward(weights, pass).matmul(heads.value);
  }

  std::vector<BlockPtr> projections_;
  BlockPtr dropout_;
  AttentionOptions options_;
};

}  // namespace

BlockPtr attention(std::vector<BlockPtr> projections, const AttentionOptions& options) {
  return std::make_shared<Attention>(std::move(projections), options);
}

}  // namespace shardrun::models
