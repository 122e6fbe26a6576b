// The projection onto the vocabulary, and the loss of a long batch, whose logits would dwarf all else.

#include <utility>
#include <vector>

#include "runtime/models/autograd.h"
#include "runtime/models/block.h"
#include "runtime/models/linear.h"
#include "runtime/models/lora.h"
#include "runtime/models/matmuls.h"
#include "runtime/ops/cross_entropy.h"

namespace shardrun::models {
namespace {

/// Each chunk reads and writes the weight's whole fp32 gradient. With this many tokens, its matmuls outweigh
/// that.
std::int64_t chunk_tokens(c10::Device device) { return device.is_cpu() ? 512 : 4096; }

/// Chunking needs the fp32 gradient of a weight that `trains` all along. A short batch's whole logits take
/// less.
std::int64_t chunked_bytes_per_word(const Extent& input, bool trains) {
  return (trains ? 4 * input.width : 0) +
         chunk_tokens(input.device) * static_cast<std::int64_t>(c10::elementSize(input.dtype));
}

bool chunks_save_memory(const Extent& input, bool trains) {
  return input.tokens * static_cast<std::int64_t>(c10::elementSize(input.dtype)) >
         chunked_bytes_per_word(input, trains);
}

/// The two operands of a product that adds to the logits, or their gradients.
struct Term {
  at::Tensor input;
  at::Tensor weight;
};

/// Returns the summed cross-entropy. The first term is the layer's own, and a second is its adapter's. Each
/// chunk's logits are turned into gradients at once, so none is computed twice. That assumes
/// Pass::loss_weight, and the backward pass corrects for the true factor.
Step chunked_loss(const std::vector<Term>& terms, const at::Tensor& bias, const Pass& pass,
                  const std::shared_ptr<at::Tensor>& tied_gradient) {
  const at::Tensor& input = terms[0].input;
  const at::TensorOptions fp32 = input.options().dtype(c10::kFloat);
  const at::Tensor expected = input.new_full({}, pass.loss_weight, fp32);
  const at::Tensor loss = input.new_zeros({}, fp32);
  std::vector<Term> of_terms(terms.size());
  for (std::size_t i = 0; i < terms.size(); ++i) {
    if (terms[i].input.requires_grad()) of_terms[i].input = input.new_empty(terms[i].input.sizes());
    if (terms[i].weight.requires_grad()) of_terms[i].weight = input.new_empty(terms[i].weight.sizes(), fp32);
  }
  const at::Tensor of_bias = bias.defined() ? input.new_zeros(bias.sizes(), fp32) : at::Tensor();

  const std::int64_t chunk = chunk_tokens(input.device());
  for (std::int64_t first = 0; first < input.size(0); first += chunk) {
    const auto part = [&](const at::Tensor& tokens) { return tokens.slice(0, first, first + chunk); };
    const at::Tensor logits = logits_of(part(input), terms[0].weight, bias);
    if (terms.size() > 1) ops::matmul(part(terms[1].input), terms[1].weight, {.right = true}, logits, logits);
    const ops::CrossEntropyForward softmax = ops::cross_entropy_forward(logits, part(pass.labels));
    loss.add_(softmax.loss);
    ops::cross_entropy_backward(logits, part(pass.labels), softmax.normalizers, expected);
    for (std::size_t i = 0; i < terms.size(); ++i) {
      const Term& of = of_terms[i];
      if (of.input.defined()) ops::matmul(logits, terms[i].weight, {}, {}, part(of.input));
      if (!of.weight.defined()) continue;
      ops::matmul(logits, part(terms[i].input), {.left = true}, first == 0 ? at::Tensor() : of.weight,
                  of.weight);
    }
    if (of_bias.defined()) of_bias.add_(logits.sum(0));
  }

  return {loss, [expected, of_bias, tied_gradient, dtype = input.scalar_type(),
                 of_terms = std::move(of_terms)](const at::Tensor& gradient) mutable {
            const at::Tensor correction = gradient.div(expected);
            const auto corrected = [&](const at::Tensor& sums) {
              return sums.defined() ? sums.to(c10::kFloat).mul_(correction).to(dtype) : sums;
            };
            std::vector<at::Tensor> results;
            for (Term& of : of_terms) {
              results.push_back(corrected(of.input));
              results.push_back(corrected(std::exchange(of.weight, {})));
            }
            if (tied_gradient) *tied_gradient = std::exchange(results[1], {});
            if (of_bias.defined()) results.push_back(corrected(of_bias));
            return results;
          }};
}

/// Declares the projection's weight, or returns the embedding's.
ParameterId output_weight(Blueprint& blueprint, const std::string& name, const Embedding& words,
                          const VocabularyOptions& options) {
  const std::string own_name = name + ".weight";
  const auto& lora = blueprint.lora();
  const bool is_copied = lora && options.is_layer && (lora->saves(name) || !blueprint[words.weight].frozen);
  if (options.tied && !is_copied) {
    blueprint[words.weight].origin.tied_names.push_back(own_name);
    return words.weight;
  }
  Origin origin{.fill = Fill::kNormal, .deviation = blueprint.deviation()};
  if (options.tied) {
    // A file has the tied weight under either name.
    origin.fallback_name = blueprint[words.weight].parameter.name;
    blueprint[words.weight].origin.fallback_name = own_name;
  }
  return blueprint.add({.parameter = {own_name, {words.options.rows, words.options.width}},
                        .origin = origin,
                        .is_embedding = true});
}

}  // namespace

BlockPtr vocabulary_projection(Blueprint& blueprint, const std::string& name, const Embedding& words,
                               const VocabularyOptions& options) {
  const std::int64_t rows = words.options.rows;
  const ParameterId weight_id = output_weight(blueprint, name, words, options);
  blueprint[weight_id].is_vocabulary = true;
  std::optional<ParameterId> bias_id;
  if (!options.bias_name.empty()) {
    bias_id = blueprint.add(
        {.parameter = {options.bias_name, {rows}}, .decays = false, .origin = options.bias_origin});
    // transformers resizes no tied output layer, and pads its bias.
    blueprint[*bias_id].origin.grows_with_zeros = options.tied;
  }
  const std::optional<Factors> factors =
      options.is_layer ? add_factors(blueprint, name, Layer::kOutput, words.options.width, rows)
                       : std::nullopt;
  const bool trains = !blueprint[weight_id].frozen;

  const auto forward = [=, tied = weight_id == words.weight](const at::Tensor& input, const Pass& pass) {
    const at::Tensor& weight = pass[weight_id];
    const at::Tensor bias = pass[bias_id];
    const auto tied_gradient = tied ? pass.tied_gradient : nullptr;
    const Extent extent{.device = input.device(),
                        .dtype = input.scalar_type(),
                        .tokens = input.size(0),
                        .width = input.size(1)};
    if (!pass.labels.defined() || !chunks_save_memory(extent, trains)) {
      return factors ? adapted_linear(input, weight, bias, /*transposed=*/false, *factors, pass)
                     : project_onto_words(input, weight, bias, tied_gradient);
    }
    std::vector<Term> terms{{input, weight}};
    if (factors) terms.push_back({low_rank_input(input, *factors, pass), pass[factors->b]});
    std::vector<at::Tensor> operands;
    for (const Term& term : terms) operands.insert(operands.end(), {term.input, term.weight});
    if (bias.defined()) operands.push_back(bias);
    return differentiable(operands, [&] { return chunked_loss(terms, bias, pass, tied_gradient); });
  };
  const auto footprint = [=](Extent& extent) {
    const Extent input = extent;
    Footprint whole = projection_footprint(extent, rows, trains);
    if (factors) whole = with_factors(whole, input, *factors);
    if (!chunks_save_memory(input, trains)) return whole;
    const std::int64_t chunked =
        rows * chunked_bytes_per_word(input, trains) +
        (trains ? ops::fp32_result_bytes(input.device, input.dtype, rows, input.width) : 0);
    return Footprint{whole.kept, whole.peak - extent.bytes() + chunked};
  };
  return make_block(forward, footprint);
}

}  // namespace shardrun::models
