// Attention: ONNX's own operators, and the two that stand for a recognised run of nodes.

#include <cmath>
#include <limits>

#include <ATen/ExpandUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>

#include "runtime/models/operators.h"
#include "runtime/onnx/operators/call.h"
#include "runtime/onnx/operators/fused.h"

namespace shardrun::onnx {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

/// Where a query has no key, the fused kernels' gradient differs from that of the plain steps.
bool leaves_each_query_a_key(const at::Tensor& mask) {
  return mask.dim() > 0 && mask.numel() > 0 && mask.amax(-1).abs().max().item<double>() < 1e3;
}

/// Whether models::attended() computes what mixed_matmul() and softmax() would.
bool suits_fused_kernel(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                        const at::Tensor& mask) {
  if (query.dim() != 4 || key.dim() != 4 || value.dim() != 4) return false;
  const Shape scores{query.size(0), query.size(1), query.size(2), key.size(2)};
  return query.sizes().slice(0, 2) == key.sizes().slice(0, 2) && key.sizes() == value.sizes() &&
         (!mask.defined() || (!mask.requires_grad() && at::is_expandable_to(mask.sizes(), scores)));
}

at::Tensor fused(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, at::Tensor mask,
                 const models::Mixing& mixing, Mode mode) {
  const c10::ScalarType type = matmul_result(query, value);
  if (mode.trial) return query.new_zeros(query.sizes(), type);
  const auto ready = [type](const at::Tensor& one) {
    return (one.stride(-1) == 1 ? one : one.contiguous()).to(type);
  };
  if (mask.defined()) {
    // A hidden key's score may round to minus infinity here, since every query has another.
    mask = mask.to(query.device(), type);
    while (mask.dim() < 4) mask = mask.unsqueeze(0);
    mask = mask.expand({-1, -1, -1, key.size(2)});
  }
  return models::attended(ready(query), ready(key), ready(value), mask, mixing);
}

/// Gives one additive mask, and whether it may stand for the masking steps. It depends on no weight, so all
/// layers share one call, and a device is waited for once.
Tensors visibility(const Call& call) {
  using namespace masking;
  // Below this, a score's exponential is zero whether or not the score is added to it.
  constexpr double kAbsorbing = -6e4;
  at::Tensor mask = wide(call.optional(kAdded));
  bool usable = true;
  if (call.has(kCondition)) {
    const at::Tensor fill = wide(call[kFill]);
    usable = fill.max().item<double>() <= kAbsorbing;
    const at::Tensor filled =
        fill.where(call.flag("fills_if") ? call[kCondition] : call[kCondition].logical_not(), 0);
    mask = mask.defined() ? mask.add(filled) : filled;
  }
  return {mask, at::full({}, usable && leaves_each_query_a_key(mask), c10::kBool)};
}

at::Tensor attend_step_by_step(const Call& call, double dropout) {
  using namespace attending;
  // Scaling the queries first keeps fp16 scores in range.
  at::Tensor scores = wide(mixed_matmul(call[kQuery].mul(call.number("scale", 1)), call[kTransposedKey]));
  if (call.has(kFactor))
    scores = call.flag("divides") ? scores.div(call[kFactor]) : scores.mul(call[kFactor]);
  if (call.has(kCondition)) {
    const at::Tensor fill = wide(call[kFill]);
    scores =
        call.flag("fills_if") ? fill.where(call[kCondition], scores) : scores.where(call[kCondition], fill);
  }
  if (call.has(kAdded)) scores = scores.add(wide(call[kAdded]));
  // The graph turns such a row's NaNs into zeros. Keeping them out keeps them from the gradient too.
  const at::Tensor blind = call.flag("guarded") ? scores.eq(kHidden).all(-1, true) : at::Tensor();
  if (blind.defined()) scores = scores.masked_fill(blind, 0);
  at::Tensor weights = softmax(scores, call.node.integer("axis", -1), call.opset);
  if (blind.defined()) weights = weights.masked_fill(blind, 0);
  return mixed_matmul(dropout > 0 ? models::dropped(weights, dropout) : weights, call[kValue]);
}

at::Tensor attend(const Call& call) {
  using namespace attending;
  const double dropout = call.mode.training ? call.number("dropout", 0) : 0;
  const std::int64_t rank = call[kQuery].dim();
  const std::int64_t axis = call.node.integer("axis", -1);
  const bool masked = call.has(kCondition) || call.has(kAdded);
  const at::Tensor factor = call.optional(kFactor);
  const bool plain =
      rank >= 3 && call[kTransposedKey].dim() == rank && (axis == -1 || axis == rank - 1) &&
      (!factor.defined() || (factor.numel() == 1 && factor.dim() <= rank)) &&
      (!masked || (call.has(kUsable) && call[kUsable].item<bool>() && call[kMask].dim() <= rank));
  if (!plain) return attend_step_by_step(call, dropout);

  const auto with_heads = [rank](const at::Tensor& one) { return rank == 3 ? one.unsqueeze(0) : one; };
  const at::Tensor query = with_heads(call[kQuery]);
  const at::Tensor key = with_heads(call[kTransposedKey].transpose(-1, -2));
  const at::Tensor value = with_heads(call[kValue]);
  if (!suits_fused_kernel(query, key, value, call.optional(kMask))) return attend_step_by_step(call, dropout);
  double scale = call.number("scale", 1);
  if (factor.defined()) scale *= call.flag("divides") ? 1 / factor.item<double>() : factor.item<double>();
  const at::Tensor mixed =
      fused(query, key, value, call.optional(kMask), {.scale = scale, .dropout = dropout}, call.mode);
  return rank == 3 ? mixed.squeeze(0) : mixed;
}

/// [rows, heads, length, width], from that or from [rows, length, heads x width].
at::Tensor split_heads(const at::Tensor& input, std::int64_t heads) {
  return input.dim() == 3 ? input.unflatten(2, {heads, -1}).transpose(1, 2) : input;
}

at::Tensor join_heads_like(const at::Tensor& heads, const at::Tensor& original) {
  return original.dim() == 3 ? heads.transpose(1, 2).flatten(2) : heads;
}

/// What the Attention operator adds to its scores.
at::Tensor attention_mask(const Call& call, const at::Tensor& query, std::int64_t keys) {
  const at::Tensor zeros = query.new_zeros({query.size(2), keys}, c10::kFloat);
  at::Tensor mask = zeros;
  if (call.has(3)) {
    const bool boolean = call[3].scalar_type() == c10::kBool;
    const at::Tensor given = boolean ? zeros.new_zeros({}).where(call[3], kHidden) : wide(call[3]);
    mask = mask.add(at::constant_pad_nd(given, {0, keys - given.size(-1)}, kHidden));
  }
  if (call.flag("is_causal"))
    mask = mask.add(zeros.add(kHidden).triu(1 + (call.has(4) ? call[4].size(2) : 0)));
  if (!call.has(6)) return mask;
  return mask.where(at::arange(keys, call[6].options()).lt(call[6].reshape({-1, 1, 1, 1})), kHidden);
}

Tensors attention(const Call& call) {
  const auto with_past = [&](std::size_t input, std::size_t past) {
    const at::Tensor heads = split_heads(call[input], call.node.integer("kv_num_heads", 1));
    return call.has(past) ? at::cat(alike({call[past], heads}), 2) : heads;
  };
  const at::Tensor query = split_heads(call[0], call.node.integer("q_num_heads", 1));
  const at::Tensor all_keys = with_past(1, 4);
  const at::Tensor all_values = with_past(2, 5);
  const std::int64_t group = query.size(1) / std::max<std::int64_t>(all_keys.size(1), 1);
  const at::Tensor key = group == 1 ? all_keys : all_keys.repeat_interleave(group, 1);
  const at::Tensor value = group == 1 ? all_values : all_values.repeat_interleave(group, 1);
  const at::Tensor mask = attention_mask(call, query, key.size(2));
  const double scale = call.number("scale", 1 / std::sqrt(static_cast<double>(query.size(3))));
  const double cap = call.number("softcap", 0);
  if (cap == 0 && !call.wants(3) && suits_fused_kernel(query, key, value, mask) &&
      leaves_each_query_a_key(mask)) {
    return {join_heads_like(fused(query, key, value, mask, {.scale = scale}, call.mode), call[0]), all_keys,
            all_values};
  }
  Tensors stages{wide(mixed_matmul(query.mul(scale), key.transpose(2, 3)))};
  stages.push_back(stages.back().add(mask));
  stages.push_back(cap == 0 ? stages.back() : stages.back().div(cap).tanh().mul(cap));
  const at::Tensor blind = stages.back().eq(kHidden).all(-1, true);
  stages.push_back(stages.back().masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0));
  return {join_heads_like(mixed_matmul(stages.back(), value), call[0]), all_keys, all_values,
          stages.at(call.node.integer("qk_matmul_output_mode", 0))};
}

at::Tensor rotate(const Call& call) {
  const at::Tensor heads = split_heads(call[0], call.node.integer("num_heads", 1));
  const std::int64_t stated = call.node.integer("rotary_embedding_dim", 0);
  const std::int64_t width = stated > 0 ? stated : heads.size(3);
  const auto angles = [&](const at::Tensor& table) {
    const at::Tensor rows =
        call.has(3) ? table.index_select(0, call[3].flatten()).unflatten(0, call[3].sizes()) : table;
    return wide(rows).slice(-1, 0, width / 2).unsqueeze(1);
  };
  const at::Tensor cos = angles(call[1]);
  const at::Tensor sin = angles(call[2]);
  const std::int64_t pair_axis = call.flag("interleaved") ? 4 : 3;
  const Tensors pair =
      heads.slice(3, 0, width).unflatten(3, pair_axis == 4 ? Shape{-1, 2} : Shape{2, -1}).unbind(pair_axis);
  const at::Tensor turned =
      at::stack({cos.mul(pair[0]).sub(sin.mul(pair[1])), sin.mul(pair[0]).add(cos.mul(pair[1]))}, pair_axis);
  return join_heads_like(at::cat({turned.flatten(3).to(heads.scalar_type()), heads.slice(3, width)}, 3),
                         call[0]);
}

constexpr Operator kAttentionOperators[] = {
    {"Attention", attention, kKeepsInputs},
    {"RotaryEmbedding", rotate},
    {kAttend, attend, kRandom | kKeepsInputs | kTakesScalars},
    {kVisibility, visibility, kDiscrete},
};

}  // namespace

std::span<const Operator> attention_operators() { return kAttentionOperators; }

}  // namespace shardrun::onnx
