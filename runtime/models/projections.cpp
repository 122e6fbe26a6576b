// Blocks that own a matrix: linear layers, embedding lookups, and the projection onto the vocabulary.
//
// Note [One gradient for a tied table]: a table of words is often a model's largest tensor. Autograd
// would hold one dense gradient from the projection and another from the lookup, and then add them.
// Instead the projection leaves its gradient in Pass::tied_gradient and reports none. The lookup, whose
// backward pass always comes later, adds its rows to that tensor and reports it as its own.

#include <utility>

#include <ATen/ops/embedding_dense_backward.h>

#include "runtime/models/autograd.h"
#include "runtime/models/block.h"
#include "runtime/models/operators.h"
#include "runtime/models/products.h"

namespace shardrun::models {
namespace {

/// With a `handover`, the weight's gradient is left there; see Note [One gradient for a tied table].
at::Tensor project_rows(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                        bool transposed, const std::shared_ptr<at::Tensor>& handover) {
  const auto backward = [=](const at::Tensor& gradient) {
    std::vector<at::Tensor> results(bias.defined() ? 3 : 2);
    // The input's comes first, so that a pager can drop the weight before its gradient takes as much room.
    if (input.requires_grad()) results[0] = (transposed ? times_transposed : times)(gradient, weight, {});
    if (weight.requires_grad()) {
      (handover ? *handover : results[1]) =
          transposed ? transposed_times(input, gradient) : transposed_times(gradient, input);
    }
    if (bias.defined() && bias.requires_grad()) results[2] = gradient.sum(0);
    return results;
  };
  return differentiable(defined_among({input, weight, bias}), [&] {
    return Step{(transposed ? times : times_transposed)(input, weight, bias), backward};
  });
}

class Linear : public Block {
 public:
  struct Parameters {
    ParameterId weight = 0;
    std::optional<ParameterId> bias;
    bool tied = false;
  };

  Linear(const Parameters& parameters, const LinearOptions& options)
      : parameters_(parameters), options_(options) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    return project_rows(input, pass[parameters_.weight], pass[parameters_.bias], options_.transposed,
                        parameters_.tied ? pass.tied_gradient : nullptr);
  }

  Footprint footprint(Extent& extent) const override {
    const Extent input = extent;
    extent.width = options_.out;
    return {input.bytes(), 2 * input.bytes() + extent.bytes() + widening_bytes(extent)};
  }

 private:
  /// In fp32: a band of the weight, the activations' columns that meet it, and those on its other side.
  std::int64_t widening_bytes(const Extent& extent) const {
    if (product_type(extent.device, extent.dtype) == extent.dtype) return 0;
    const std::int64_t columns = options_.transposed ? options_.out : options_.in;
    const std::int64_t band =
        std::min(options_.transposed ? options_.in : options_.out, widened_rows(columns));
    return 4 * (band * columns + extent.tokens * (band + columns));
  }

  Parameters parameters_;
  LinearOptions options_;
};

/// The rows of a table that a batch uses.
struct UsedRows {
  /// Each one once.
  at::Tensor rows;
  /// For each token, the index of its row in `rows`.
  at::Tensor slots;
  /// The padding row's index in `rows`, or -1.
  std::int64_t padding_slot = -1;
};

UsedRows used_rows(const std::vector<std::int64_t>& keys, std::optional<std::int64_t> padding_row,
                   c10::Device device) {
  std::vector<std::int64_t> rows = keys;
  std::ranges::sort(rows);
  rows.erase(std::ranges::unique(rows).begin(), rows.end());
  const auto slot_of = [&](std::int64_t key) { return std::ranges::lower_bound(rows, key) - rows.begin(); };
  std::vector<std::int64_t> slots(keys.size());
  std::ranges::transform(keys, slots.begin(), slot_of);
  const bool padded = padding_row && std::ranges::binary_search(rows, *padding_row);
  return {upload(rows, device), upload(slots, device), padded ? slot_of(*padding_row) : -1};
}

class Lookup : public Block {
 public:
  Lookup(const Table& table, LookupKey key) : table_(table), key_(key) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    const at::Tensor& weight = pass[table_.weight];
    const std::vector<std::int64_t> wanted = keys(*pass.batch);
    const auto handover = key_ == LookupKey::kToken ? pass.tied_gradient : std::make_shared<at::Tensor>();
    const at::Tensor found = differentiable({weight}, [&] {
      const UsedRows used = used_rows(wanted, table_.options.padding_row, weight.device());
      return Step{weight.index_select(0, upload(wanted, weight.device())),
                  [this, used, handover](const at::Tensor& gradient) {
                    return std::vector{add_rows(std::exchange(*handover, {}), used, gradient)};
                  }};
    });
    return input.defined() ? input.add(found) : found;
  }

  Footprint footprint(Extent& extent) const override {
    extent.width = table_.options.width;
    const std::int64_t widened = extent.dtype == c10::kFloat ? 0 : 4 * extent.numel();
    const std::int64_t sums = 4 * std::min(extent.tokens, table_.options.rows) * extent.width;
    return {8 * extent.tokens, std::max(3 * extent.bytes(), extent.bytes() + widened + sums)};
  }

 private:
  std::vector<std::int64_t> keys(const data::Batch& batch) const {
    if (key_ == LookupKey::kToken) return batch.input_ids;
    if (key_ == LookupKey::kTokenType && !batch.token_type_ids.empty()) return batch.token_type_ids;
    std::vector<std::int64_t> keys(batch.input_ids.size(), 0);
    if (key_ == LookupKey::kPosition) {
      for (std::int64_t i = 0; i < std::ssize(keys); ++i) keys[i] = i % batch.length;
    }
    if (key_ == LookupKey::kPositionAfterPadding) {
      const std::int64_t padding = *table_.options.padding_row;
      std::int64_t position = padding;
      for (std::int64_t i = 0; i < std::ssize(keys); ++i) {
        if (i % batch.length == 0) position = padding;
        keys[i] = batch.input_ids[i] == padding ? padding : ++position;
      }
    }
    return keys;
  }

  /// A row's thousands of uses are summed in fp32 and in a fixed order, and only then added to `dense`.
  at::Tensor add_rows(at::Tensor dense, const UsedRows& used, const at::Tensor& gradient) const {
    const at::Tensor sums =
        at::embedding_dense_backward(gradient.to(c10::kFloat), used.slots, used.rows.numel(),
                                     used.padding_slot, /*scale_grad_by_freq=*/false);
    if (!dense.defined()) dense = gradient.new_zeros({table_.options.rows, table_.options.width});
    dense.index_add_(0, used.rows, sums.to(dense.scalar_type()));
    return dense;
  }

  Table table_;
  LookupKey key_;
};

ParameterId add_matrix(Blueprint& blueprint, const std::string& name, const LinearOptions& options) {
  std::vector<std::int64_t> shape = {options.out, options.in};
  if (options.transposed) std::swap(shape[0], shape[1]);
  const double deviation = options.deviation.value_or(blueprint.deviation());
  return blueprint.add(
      {.parameter = {name + ".weight", shape},
       .origin = {.fill = options.uniform ? Fill::kUniform : Fill::kNormal, .deviation = deviation}});
}

}  // namespace

at::Tensor projected(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                     bool transposed) {
  if (input.dim() == 2) return project_rows(input, weight, bias, transposed, nullptr);
  const at::Tensor output =
      project_rows(input.reshape({-1, input.size(-1)}), weight, bias, transposed, nullptr);
  std::vector<std::int64_t> shape = input.sizes().vec();
  shape.back() = output.size(1);
  return output.view(shape);
}

BlockPtr linear(Blueprint& blueprint, const std::string& name, const LinearOptions& options) {
  Linear::Parameters parameters = {.weight = add_matrix(blueprint, name, options)};
  if (options.bias) {
    const Origin origin = options.uniform ? blueprint[parameters.weight].origin : Origin();
    parameters.bias =
        blueprint.add({.parameter = {name + ".bias", {options.out}}, .decays = false, .origin = origin});
  }
  return std::make_shared<Linear>(parameters, options);
}

Table table(Blueprint& blueprint, const std::string& name, const TableOptions& options) {
  const Origin origin = {
      .fill = options.fill, .deviation = blueprint.deviation(), .zero_row = options.padding_row};
  return {blueprint.add({.parameter = {name + ".weight", {options.rows, options.width}}, .origin = origin}),
          options};
}

BlockPtr lookup(const Table& table, LookupKey key) { return std::make_shared<Lookup>(table, key); }

BlockPtr vocabulary_projection(Blueprint& blueprint, const std::string& name, const Table& words,
                               const VocabularyOptions& options) {
  const LinearOptions shape = {.in = words.options.width, .out = words.options.rows};
  Linear::Parameters parameters = {.weight = words.weight, .tied = options.tied};
  if (options.tied) {
    blueprint[words.weight].origin.tied_names.push_back(name + ".weight");
  } else {
    parameters.weight = add_matrix(blueprint, name, shape);
  }
  if (!options.bias_name.empty()) {
    parameters.bias = blueprint.add(
        {.parameter = {options.bias_name, {shape.out}}, .decays = false, .origin = options.bias_origin});
  }
  return std::make_shared<Linear>(parameters, shape);
}

}  // namespace shardrun::models
