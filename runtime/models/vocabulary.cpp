// The projection onto the vocabulary, and the loss of a long batch, whose logits would dwarf all else.

#include <utility>

#include "runtime/models/autograd.h"
#include "runtime/models/block.h"
#include "runtime/models/linear.h"
#include "runtime/models/matmuls.h"
#include "runtime/ops/cross_entropy.h"

namespace shardrun::models {
namespace {

/// Each chunk reads and writes the weight's whole fp32 gradient. With this many tokens, its matmuls outweigh
/// that.
std::int64_t chunk_tokens(c10::Device device) { return device.is_cpu() ? 512 : 4096; }

/// Chunking needs the weight and its fp32 gradient at once. A short batch's whole logits take less than that.
std::int64_t chunked_bytes_per_word(c10::Device device, c10::ScalarType dtype, std::int64_t width) {
  return 4 * width + chunk_tokens(device) * static_cast<std::int64_t>(c10::elementSize(dtype));
}

bool chunks_save_memory(c10::Device device, c10::ScalarType dtype, std::int64_t tokens, std::int64_t width) {
  return tokens * static_cast<std::int64_t>(c10::elementSize(dtype)) >
         chunked_bytes_per_word(device, dtype, width);
}

/// Returns the summed cross-entropy. Each chunk's logits are turned into gradients at once, so none is
/// computed twice. That assumes Pass::loss_weight, and the backward pass corrects for the true factor.
Step chunked_loss(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias, const Pass& pass,
                  const std::shared_ptr<at::Tensor>& tied_gradient) {
  const at::TensorOptions fp32 = input.options().dtype(c10::kFloat);
  const at::Tensor expected = input.new_full({}, pass.loss_weight, fp32);
  const at::Tensor loss = input.new_zeros({}, fp32);
  const at::Tensor of_input = input.new_empty(input.sizes());
  at::Tensor of_weight = weight.requires_grad() ? input.new_empty(weight.sizes(), fp32) : at::Tensor();
  const at::Tensor of_bias = bias.defined() ? input.new_zeros(bias.sizes(), fp32) : at::Tensor();

  const std::int64_t chunk = chunk_tokens(input.device());
  for (std::int64_t first = 0; first < input.size(0); first += chunk) {
    const auto part = [&](const at::Tensor& tokens) { return tokens.slice(0, first, first + chunk); };
    const at::Tensor logits = logits_of(part(input), weight, bias);
    const ops::CrossEntropyForward softmax = ops::cross_entropy_forward(logits, part(pass.labels));
    loss.add_(softmax.loss);
    ops::cross_entropy_backward(logits, part(pass.labels), softmax.normalizers, expected);
    ops::matmul(logits, weight, {}, {}, part(of_input));
    if (of_weight.defined()) {
      ops::matmul(logits, part(input), {.left = true}, first == 0 ? at::Tensor() : of_weight, of_weight);
    }
    if (of_bias.defined()) of_bias.add_(logits.sum(0));
  }

  return {loss, [=, of_weight = std::move(of_weight)](const at::Tensor& gradient) mutable {
            const at::Tensor correction = gradient.div(expected);
            const auto corrected = [&](const at::Tensor& sums) {
              return sums.defined() ? sums.to(c10::kFloat).mul_(correction).to(of_input.scalar_type()) : sums;
            };
            std::vector<at::Tensor> results = {corrected(of_input), at::Tensor()};
            (tied_gradient ? *tied_gradient : results[1]) = corrected(std::exchange(of_weight, {}));
            if (of_bias.defined()) results.push_back(corrected(of_bias));
            return results;
          }};
}

}  // namespace

BlockPtr vocabulary_projection(Blueprint& blueprint, const std::string& name, const Embedding& words,
                               const VocabularyOptions& options) {
  const std::int64_t rows = words.options.rows;
  ParameterId weight_id = words.weight;
  std::optional<ParameterId> bias_id;
  if (options.tied) {
    blueprint[words.weight].origin.tied_names.push_back(name + ".weight");
  } else {
    weight_id = add_embedding(blueprint, name, {.rows = rows, .width = words.options.width}).weight;
  }
  blueprint[weight_id].is_vocabulary = true;
  if (!options.bias_name.empty()) {
    bias_id = blueprint.add(
        {.parameter = {options.bias_name, {rows}}, .decays = false, .origin = options.bias_origin});
    // transformers resizes no tied output layer, and pads its bias.
    blueprint[*bias_id].origin.grows_with_zeros = options.tied;
  }

  const auto forward = [=, tied = options.tied](const at::Tensor& input, const Pass& pass) {
    const at::Tensor& weight = pass[weight_id];
    const at::Tensor bias = pass[bias_id];
    const auto tied_gradient = tied ? pass.tied_gradient : nullptr;
    if (!pass.labels.defined() ||
        !chunks_save_memory(input.device(), input.scalar_type(), input.size(0), input.size(1))) {
      return project_onto_words(input, weight, bias, tied_gradient);
    }
    return differentiable(defined_among({input, weight, bias}),
                          [&] { return chunked_loss(input, weight, bias, pass, tied_gradient); });
  };
  const auto footprint = [=](Extent& extent) {
    const Extent input = extent;
    const Footprint whole = projection_footprint(extent, rows);
    if (!chunks_save_memory(input.device, input.dtype, input.tokens, input.width)) return whole;
    const std::int64_t chunked = rows * chunked_bytes_per_word(input.device, input.dtype, input.width) +
                                 ops::fp32_result_bytes(input.device, input.dtype, rows, input.width);
    return Footprint{whole.kept, whole.peak - extent.bytes() + chunked};
  };
  return make_block(forward, footprint);
}

}  // namespace shardrun::models
