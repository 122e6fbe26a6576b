#include <functional>
#include <limits>
#include <utility>

#include <ATen/SDPBackend.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/full.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <c10/core/GradMode.h>

#include "runtime/models/fusion.h"
#include "runtime/models/length_groups.h"
#include "runtime/models/matmuls.h"
#include "runtime/models/operators.h"
#include "runtime/ops/gpu.h"

namespace shardrun::models {
namespace {

using at::Tensor;

struct Visibility {
  /// Added to the scores.
  Tensor mask;
  /// The queries that may see no key. They are unmasked, to keep NaNs out, and their result is zeroed.
  Tensor blind;
};

constexpr float kHidden = -std::numeric_limits<float>::infinity();

constexpr std::int64_t kMostKeysOfOwnKernel = 512;
/// On a GPU, padding rows to this length costs less than launching more kernels.
constexpr std::int64_t kShortRowOnGpu = 128;

/// LibTorch's fused CPU kernel has no dropout. Without dropout it gets the long rows, whose keys and values
/// outgrow the cache and which gain most from a CPU's 16-bit matmuls.
bool takes_own_kernel(c10::Device device, double dropout, std::int64_t keys) {
  return device.is_cpu() && (dropout > 0 || keys <= kMostKeysOfOwnKernel);
}

/// The mask of a causal model; see AttentionOptions::window.
Tensor causal_mask(std::int64_t length, std::int64_t window, const at::TensorOptions& type) {
  const Tensor all = at::full({length, length}, kHidden, type);
  return window > 0 ? all.triu(1).add_(all.tril(-window)) : all.triu(1);
}

/// A GPU's fused kernels take heads whose width is a multiple of this.
constexpr std::int64_t kHeadAlignment = 8;

/// With each head of the second axis once for every query in its group.
Tensor repeated(const Tensor& heads, std::int64_t count) {
  if (heads.size(1) == count) return heads;
  std::vector<std::int64_t> shape = heads.sizes().vec();
  shape.insert(shape.begin() + 2, count / heads.size(1));
  return heads.unsqueeze(2).expand(shape).contiguous().flatten(1, 2);
}

/// Where none of a GPU's fused kernels takes its operands, scaled_dot_product_attention() silently keeps all
/// the scores. Which of them take groups depends on the GPU, the type, the mask and the version of PyTorch.
Tensor attended_on_gpu(Tensor query, Tensor key, Tensor value, std::optional<Tensor> mask,
                       const Mixing& mixing) {
  const std::int64_t heads = query.size(1);
  const std::int64_t width = query.size(3);
  if (const std::int64_t excess = width % kHeadAlignment; excess > 0) {
    for (Tensor* operand : {&query, &key, &value})
      *operand = at::constant_pad_nd(*operand, {0, kHeadAlignment - excess});
  }
  if (mask && mask->stride(-1) != 1) mask = mask->clone(c10::MemoryFormat::Contiguous);
  if (key.size(1) != heads &&
      at::_fused_sdp_choice(query, key, value, mask, mixing.dropout, mixing.causal, mixing.scale,
                            /*enable_gqa=*/true) == static_cast<std::int64_t>(at::SDPBackend::math)) {
    key = repeated(key, heads);
    value = repeated(value, heads);
  }
  const Tensor mixed =
      at::scaled_dot_product_attention(query, key, value, mask, mixing.dropout, mixing.causal, mixing.scale,
                                       /*enable_gqa=*/key.size(1) != heads);
  return mixed.size(3) == width ? mixed : mixed.slice(3, 0, width);
}

class Attention {
 public:
  Attention(std::vector<BlockPtr> projections, const AttentionOptions& options)
      : projections_(std::move(projections)), options_(options) {}

  Tensor forward(const Tensor& input, const Pass& pass) const {
    return mixed_rows(project(input, pass), pass.training ? options_.dropout : 0, pass);
  }

  Footprint footprint(Extent& extent) const {
    const Extent input = extent;
    const Footprint projection = projections_.front()->footprint(extent);
    if (projections_.size() == 1) extent.width /= 3;
    extent.attention_width += extent.width;
    const bool own = takes_own_kernel(extent.device, options_.dropout, extent.length);
    Extent inner = extent;
    if (!own) inner.dtype = matmul_type(extent.device, extent.dtype);
    Extent values = input;
    projections_.back()->footprint(values);
    values.dtype = inner.dtype;
    const std::int64_t operands =
        inner.bytes() + 2 * (repeats_heads(extent) ? inner.bytes() : std::min(values.bytes(), inner.bytes()));

    Footprint mixing = {input.bytes() + operands};
    // A projection may keep more than the input that they share, such as what it normalises.
    for (const BlockPtr& block : projections_) {
      Extent own_extent = input;
      mixing.kept += std::max<std::int64_t>(0, block->footprint(own_extent).kept - input.bytes());
    }
    if (own) {
      mixing.peak = mixing.kept + operands + inner.bytes() +
                    ops::attention_workspace_bytes(extent.length, extent.width / options_.heads, false);
    } else {
      const std::int64_t log_sums = 4 * extent.tokens * options_.heads;
      const std::int64_t mask =
          slides(extent.length) ? inner.bytes() / inner.numel() * extent.length * extent.length : 0;
      mixing.kept += log_sums + mask;
      mixing.peak = mixing.kept + operands + 2 * inner.bytes();
      // The kernel also keeps its output, which the next block counts already unless the types differ.
      if (inner.dtype != extent.dtype) mixing.kept += inner.bytes();
    }
    return {mixing.kept, std::max(mixing.peak, projection.peak)};
  }

 private:
  bool slides(std::int64_t length) const { return options_.window > 0 && options_.window < length; }

  /// Whether flash attention is out of reach. A GPU that is only planned for is taken to have it.
  bool repeats_heads(const Extent& extent) const {
    if (extent.device.is_cpu()) return false;
    return extent.dtype == c10::kFloat || slides(extent.length) ||
           (extent.device.is_cuda() && ops::gpu_properties(extent.device).major < 8);
  }

  /// The queries, keys and values, each [tokens, heads, head width].
  std::vector<Tensor> project(const Tensor& input, const Pass& pass) const {
    std::vector<Tensor> parts;
    parts.reserve(projections_.size());
    for (const BlockPtr& projection : projections_) parts.push_back(projection->forward(input, pass));
    if (parts.size() == 1) parts = parts[0].chunk(3, 1);
    const std::int64_t head_width = parts[0].size(1) / options_.heads;
    for (Tensor& part : parts) part = part.unflatten(1, {-1, head_width});
    return parts;
  }

  Tensor mixed_rows(std::vector<Tensor> parts, double dropout, const Pass& pass) const {
    if (takes_own_kernel(parts[0].device(), dropout, pass.length)) return on_cpu(parts, dropout, pass);
    if (suits_ragged_kernels(parts[0], pass)) {
      if (suits_flash(parts[0], dropout)) return by_ragged_flash(parts, dropout, pass);
      // On ragged rows this kernel's two passes drop different weights, which would spoil the gradient.
      if (dropout == 0) return by_ragged_efficient(parts, pass);
    }
    if (pass.is_packed()) {
      const LengthGroups groups =
          group_by_length(pass, parts[0].is_cpu() ? kMostKeysOfOwnKernel : kShortRowOnGpu);
      if (!groups.passes.empty()) return by_groups(std::move(parts), dropout, groups);
    }
    return padded(std::move(parts), dropout, pass);
  }

  Tensor by_groups(std::vector<Tensor> parts, double dropout, const LengthGroups& groups) const {
    std::vector<std::vector<Tensor>> pieces;
    pieces.reserve(parts.size());
    for (Tensor& part : parts)
      pieces.push_back(std::exchange(part, {}).index_select(0, groups.order).split_with_sizes(groups.tokens));
    std::vector<Tensor> results;
    results.reserve(groups.passes.size());
    for (std::size_t i = 0; i < groups.passes.size(); ++i)
      results.push_back(mixed_rows({pieces[0][i], pieces[1][i], pieces[2][i]}, dropout, groups.passes[i]));
    return at::cat(results).index_select(0, groups.inverse);
  }

  Tensor on_cpu(const std::vector<Tensor>& parts, double dropout, const Pass& pass) const {
    const auto heads = [&](const Tensor& part) {
      return part.unflatten(0, {pass.is_packed() ? 1 : pass.rows, -1}).transpose(1, 2);
    };
    return joined(attended_on_cpu({heads(parts[0]), heads(parts[1]), heads(parts[2])},
                                  {.scale = options_.scale,
                                   .dropout = ops::Dropout::draw(dropout, c10::kCPU),
                                   .causal = options_.causal,
                                   .window = options_.window,
                                   .mask = pass.has_unpacked_padding() ? pass.key_mask : Tensor(),
                                   .starts = pass.is_packed() ? pass.starts : Tensor(),
                                   .length = pass.length}));
  }

  /// scaled_dot_product_attention() would leave flash attention for a slower kernel at the sight of a mask.
  bool suits_ragged_kernels(const Tensor& query, const Pass& pass) const {
    return query.is_cuda() && pass.is_packed() && query.size(2) % kHeadAlignment == 0 && !slides(pass.length);
  }

  static bool suits_flash(const Tensor& query, double dropout) {
    return query.scalar_type() != c10::kFloat && query.size(2) <= 128 && dropout < 1 &&
           ops::gpu_properties(query.device()).major >= 8;
  }

  Tensor by_ragged_flash(const std::vector<Tensor>& parts, double dropout, const Pass& pass) const {
    return std::get<0>(at::_flash_attention_forward(parts[0], parts[1], parts[2], pass.device_starts,
                                                    pass.device_starts, pass.length, pass.length, dropout,
                                                    options_.causal, /*return_debug_mask=*/false,
                                                    options_.scale))
        .flatten(1);
  }

  /// The rows are passed as a single one, which must be at least as long as the maximum length that is given.
  Tensor by_ragged_efficient(const std::vector<Tensor>& parts, const Pass& pass) const {
    constexpr std::int64_t kNoMask = 0;
    constexpr std::int64_t kCausalFromTopLeft = 1;
    const auto row = [&](const Tensor& part) { return repeated(part, options_.heads).unsqueeze(0); };
    const std::int64_t longest = std::min(pass.length, parts[0].size(0));
    return std::get<0>(at::_efficient_attention_forward(
                           row(parts[0]), row(parts[1]), row(parts[2]), /*bias=*/std::nullopt,
                           pass.device_starts, pass.device_starts, longest, longest, /*dropout_p=*/0,
                           options_.causal ? kCausalFromTopLeft : kNoMask,
                           /*compute_log_sumexp=*/c10::GradMode::is_enabled(), options_.scale))
        .view({parts[0].size(0), -1});
  }

  Tensor padded(std::vector<Tensor> parts, double dropout, const Pass& pass) const {
    const Visibility visibility = visibility_in(pass, parts[0].options());
    for (Tensor& part : parts) part = pass.pad(part).unflatten(0, {pass.rows, pass.length}).transpose(1, 2);
    Tensor mixed = attended(std::move(parts[0]), std::move(parts[1]), std::move(parts[2]), visibility.mask,
                            {options_.scale, dropout, options_.causal && !visibility.mask.defined()});
    if (visibility.blind.defined()) mixed = mixed.masked_fill(visibility.blind, 0);
    return pass.pack(joined(mixed));
  }

  /// A causal model's mask, if there is one, hides the future too.
  Visibility visibility_in(const Pass& pass, const at::TensorOptions& type) const {
    const auto causal = [&] { return causal_mask(pass.length, options_.window, type); };
    if (!pass.has_unpacked_padding()) {
      // No token that matters to a causal model sees any padding.
      if (options_.causal) return {.mask = slides(pass.length) ? causal() : Tensor()};
      return {.mask = pass.key_mask.defined() ? pass.key_mask.to(type) : Tensor()};
    }
    const Tensor mask = options_.causal ? pass.key_mask.to(type).add(causal()) : pass.key_mask.to(type);
    const Tensor blind = mask.eq(kHidden).all(-1, /*keepdim=*/true);
    return {mask.masked_fill(blind, 0), blind};
  }

  std::vector<BlockPtr> projections_;
  AttentionOptions options_;
};

}  // namespace

Tensor attended(Tensor query, Tensor key, Tensor value, Tensor mask, const Mixing& mixing) {
  if (has_kernels(query) && takes_own_kernel(query.device(), mixing.dropout, key.size(2))) {
    return attended_on_cpu({query, key, value}, {.scale = mixing.scale,
                                                 .dropout = ops::Dropout::draw(mixing.dropout, c10::kCPU),
                                                 .causal = mixing.causal,
                                                 .mask = mask});
  }
  const c10::ScalarType given = query.scalar_type();
  const c10::ScalarType type = matmul_type(query.device(), given);
  for (Tensor* operand : {&query, &key, &value, &mask}) {
    if (operand->defined()) *operand = operand->to(type);
  }
  const std::optional<Tensor> added = mask.defined() ? std::optional(mask) : std::nullopt;
  if (!query.is_cpu())
    return attended_on_gpu(std::move(query), std::move(key), std::move(value), added, mixing);
  return at::scaled_dot_product_attention(query, key, value, added, mixing.dropout, mixing.causal,
                                          mixing.scale,
                                          /*enable_gqa=*/key.size(1) != query.size(1))
      .to(given);
}

BlockPtr attention(std::vector<BlockPtr> projections, const AttentionOptions& options) {
  const Attention block(std::move(projections), options);
  return make_block(std::bind_front(&Attention::forward, block),
                    std::bind_front(&Attention::footprint, block));
}

}  // namespace shardrun::models
