#include <limits>
#include <utility>

#include <ATen/ops/full.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include "runtime/models/block.h"
#include "runtime/models/operators.h"
#include "runtime/models/products.h"

namespace shardrun::models {
namespace {

struct Visibility {
  /// Added to the scores.
  at::Tensor mask;
  /// The queries that may see no key. They are unmasked, to keep NaNs out, and their result is zeroed.
  at::Tensor blind;
};

constexpr float kHidden = -std::numeric_limits<float>::infinity();

/// LibTorch's fused CPU kernel has no dropout, and its fallback works in fp32 with slow random numbers.
bool is_unfused(c10::Device device, double dropout) { return device.is_cpu() && dropout > 0; }

/// The mask of a causal model; see AttentionOptions::window.
at::Tensor causal_mask(std::int64_t queries, std::int64_t keys, std::int64_t window,
                       const at::TensorOptions& type) {
  const at::Tensor all = at::full({queries, keys}, kHidden, type);
  return window > 0 ? all.triu(1).add_(all.tril(-window)) : all.triu(1);
}

/// A contiguous copy, with each head once for every query in its group.
at::Tensor repeated(const at::Tensor& heads, std::int64_t count) {
  return heads.unsqueeze(2).expand({-1, -1, count / heads.size(1), -1, -1}).contiguous().flatten(1, 2);
}

class Attention : public Block {
 public:
  Attention(std::vector<BlockPtr> projections, const AttentionOptions& options)
      : projections_(std::move(projections)), options_(options) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    const double dropout = pass.training ? options_.dropout : 0;
    const c10::ScalarType type = inner_type(input.device(), input.scalar_type(), dropout);
    const Visibility visibility = visibility_in(pass, input.options().dtype(type));
    std::vector<at::Tensor> heads = project(input, pass, type);
    at::Tensor mixed =
        attended(std::move(heads[0]), std::move(heads[1]), std::move(heads[2]), visibility.mask,
                 {options_.scale, dropout, options_.causal && !visibility.mask.defined()});
    if (visibility.blind.defined()) mixed = mixed.masked_fill(visibility.blind, 0);
    return mixed.transpose(1, 2).flatten(2).flatten(0, 1).to(input.scalar_type());
  }

  Footprint footprint(Extent& extent) const override {
    const Extent input = extent;
    const Footprint projection = projections_.front()->footprint(extent);
    if (projections_.size() == 1) extent.width /= 3;
    Extent inner = extent;
    inner.dtype = inner_type(extent.device, extent.dtype, options_.dropout);

    Footprint mixing;
    if (is_unfused(extent.device, options_.dropout)) {
      Extent scores = inner;
      scores.width = options_.heads * extent.length;
      // The probabilities are kept before and after dropout, and their gradient joins them.
      mixing.kept = input.bytes() + 3 * inner.bytes() + 2 * scores.bytes();
      mixing.peak = mixing.kept + scores.bytes() + 2 * inner.bytes();
    } else {
      Extent values = input;
      projections_.back()->footprint(values);
      values.dtype = inner.dtype;
      const std::int64_t operands = inner.bytes() + 2 * std::min(values.bytes(), inner.bytes());
      const std::int64_t log_sums = 4 * extent.tokens * options_.heads;
      const std::int64_t mask =
          slides(extent.length) ? inner.bytes() / inner.numel() * extent.length * extent.length : 0;
      const std::int64_t always = input.bytes() + operands + log_sums + mask;
      // The kernel keeps its output too, but so does the next block, unless the types differ.
      mixing.kept = always + (inner.dtype == extent.dtype ? 0 : inner.bytes());
      mixing.peak = always + operands + 2 * inner.bytes();
    }
    return {mixing.kept, std::max(mixing.peak, projection.peak)};
  }

 private:
  bool slides(std::int64_t length) const { return options_.window > 0 && options_.window < length; }

  /// The fused kernels keep their scores in fp32 in any case.
  c10::ScalarType inner_type(c10::Device device, c10::ScalarType dtype, double dropout) const {
    return is_unfused(device, dropout) && options_.upcast ? c10::kFloat : product_type(device, dtype);
  }

  /// The queries, keys and values, each [rows, heads, length, head width].
  std::vector<at::Tensor> project(const at::Tensor& input, const Pass& pass, c10::ScalarType type) const {
    std::vector<at::Tensor> parts;
    parts.reserve(projections_.size());
    for (const BlockPtr& projection : projections_)
      parts.push_back(projection->forward(input, pass).to(type));
    if (parts.size() == 1) parts = parts[0].chunk(3, 1);
    const std::int64_t head_width = parts[0].size(1) / options_.heads;
    for (at::Tensor& part : parts) part = part.view({pass.rows, pass.length, -1, head_width}).transpose(1, 2);
    return parts;
  }

  /// A causal model's mask, if there is one, hides the future too.
  Visibility visibility_in(const Pass& pass, const at::TensorOptions& type) const {
    const auto causal = [&] { return causal_mask(pass.length, pass.length, options_.window, type); };
    if (pass.plain_padding) {
      // No token that matters to a causal model sees any padding.
      if (options_.causal) return {.mask = slides(pass.length) ? causal() : at::Tensor()};
      return {.mask = pass.key_mask.defined() ? pass.key_mask.to(type) : at::Tensor()};
    }
    const at::Tensor mask = options_.causal ? pass.key_mask.to(type).add(causal()) : pass.key_mask.to(type);
    const at::Tensor blind = mask.eq(kHidden).all(-1, /*keepdim=*/true);
    return {mask.masked_fill(blind, 0), blind};
  }

  std::vector<BlockPtr> projections_;
  AttentionOptions options_;
};

}  // namespace

at::Tensor attended(at::Tensor query, at::Tensor key, at::Tensor value, at::Tensor mask, Mixing mixing) {
  const c10::ScalarType given = query.scalar_type();
  const c10::ScalarType type = product_type(query.device(), given);
  for (at::Tensor* operand : {&query, &key, &value, &mask}) {
    if (operand->defined()) *operand = operand->to(type);
  }
  const bool unfused = is_unfused(query.device(), mixing.dropout);
  if (mixing.causal && (unfused || mask.defined())) {
    const at::Tensor future = causal_mask(query.size(2), key.size(2), 0, query.options());
    mask = mask.defined() ? mask.add(future) : future;
    mixing.causal = false;
  }
  // Of a GPU's fused kernels only flash attention takes groups, and it takes neither a mask nor fp32.
  const std::int64_t heads = query.size(1);
  if (unfused || (key.size(1) != heads && !query.is_cpu() && (mask.defined() || type == c10::kFloat))) {
    key = repeated(key, heads);
    value = repeated(value, heads);
  }
  if (!unfused) {
    return at::scaled_dot_product_attention(query, key, value,
                                            mask.defined() ? std::optional(mask) : std::nullopt,
                                            mixing.dropout, mixing.causal, mixing.scale,
                                            /*enable_gqa=*/key.size(1) != heads)
        .to(given);
  }
  // Scaling the queries first keeps fp16 scores in range. The copies free the projections' outputs.
  query = query.contiguous().mul(mixing.scale);
  at::Tensor weights = query.matmul(key.transpose(2, 3));
  if (mask.defined()) weights.add_(mask);
  weights = weights.softmax(-1);
  return dropped(weights, mixing.dropout).matmul(value).to(given);
}

BlockPtr attention(std::vector<BlockPtr> projections, const AttentionOptions& options) {
  return std::make_shared<Attention>(std::move(projections), options);
}

}  // namespace shardrun::models
