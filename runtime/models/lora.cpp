#include "runtime/models/lora.h"

#include <cmath>
#include <vector>

#include "runtime/models/autograd.h"
#include "runtime/models/lora_modules.h"
#include "runtime/models/matmuls.h"
#include "runtime/models/operators.h"

namespace shardrun::models {
namespace {

/// Dropout is its own gradient, given the same seed.
at::Tensor under_mask(const at::Tensor& values, const ops::Dropout& dropout) {
  if (dropout.probability == 0) return values;
  return ops::norm_forward({.input = values, .dropout = dropout}, {}).output;
}

}  // namespace

std::optional<Factors> add_factors(Blueprint& blueprint, const std::string& module, Layer layer,
                                   std::int64_t in, std::int64_t out) {
  if (!blueprint.lora() || !blueprint.lora()->adapts(module, layer)) return std::nullopt;
  const config::LoraConfig& lora = blueprint.lora()->config();
  const bool embeds = layer == Layer::kEmbedding;
  const FactorNames names = embeds ? kEmbeddingFactors : kLinearFactors;
  // As in PEFT, one factor starts as zeros, so that the model starts as its base.
  const Origin of_a = embeds ? Origin() : Origin{.fill = Fill::kUniform, .deviation = 1 / std::sqrt(in)};
  const Origin of_b = embeds ? Origin{.fill = Fill::kNormal, .deviation = 1} : Origin();
  return Factors{
      .a = blueprint.add(
          {.parameter = {module + names.a, {lora.rank, in}}, .origin = of_a, .is_embedding = embeds}),
      .b = blueprint.add({.parameter = {module + names.b, {out, lora.rank}}, .origin = of_b}),
      .rank = lora.rank,
      .scale = scale_of(lora),
      .dropout = lora.dropout};
}

at::Tensor adapted_linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                          bool transposed, const Factors& factors, const Pass& pass) {
  const at::Tensor& a = pass[factors.a];
  const at::Tensor& b = pass[factors.b];
  const double scale = factors.scale;
  const ops::Dropout dropout = ops::Dropout::draw(pass.training ? factors.dropout : 0, input.device());
  // In both passes the base's product is added onto the adapter's, so the larger term is rounded only once.
  return differentiable({input, a, b}, [&] {
    const at::Tensor low = times(under_mask(input, dropout), a, {.right = true}).mul_(scale);
    const at::Tensor output = times(low, b, {.right = true}, bias);
    ops::matmul(input, weight, {.right = !transposed}, output, output);
    return Step{output, [input, weight, a, b, low, scale, dropout, transposed](const at::Tensor& gradient) {
                  std::vector<at::Tensor> results(3);
                  const at::Tensor of_low = times(gradient, b, {}).mul_(scale);
                  if (input.requires_grad()) {
                    results[0] = under_mask(times(of_low, a, {}), dropout);
                    ops::matmul(gradient, weight, {.right = transposed}, results[0], results[0]);
                  }
                  if (a.requires_grad())
                    results[1] = times(of_low, under_mask(input, dropout), {.left = true});
                  if (b.requires_grad()) results[2] = times(gradient, low, {.left = true});
                  return results;
                }};
  });
}

at::Tensor low_rank_input(const at::Tensor& input, const Factors& factors, const Pass& pass) {
  const at::Tensor kept = dropped(input, pass.training ? factors.dropout : 0);
  return projected(kept, pass[factors.a], {}).mul(factors.scale);
}

at::Tensor low_rank_rows(zero::Lookup lookup, const Factors& factors, const Pass& pass) {
  lookup.tied_gradient = nullptr;
  const at::Tensor table = pass[factors.a].t().clone(c10::MemoryFormat::Contiguous);
  return projected(zero::look_up(table, lookup).mul(factors.scale), pass[factors.b], {});
}

Footprint with_factors(const Footprint& frozen, const Extent& input, const Factors& factors) {
  Extent low = input;
  low.width = factors.rank;
  const std::int64_t kept = input.bytes() + low.bytes();
  return {kept, frozen.peak + kept + low.bytes() + (factors.dropout > 0 ? input.bytes() : 0)};
}

}  // namespace shardrun::models
