#include "runtime/onnx/graph_model.h"

#include <algorithm>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include "runtime/models/block.h"
#include "runtime/models/loss.h"
#include "runtime/models/pretrained.h"
#include "runtime/onnx/program/executor.h"

namespace shardrun::onnx {
namespace {

using config::Task;
using Named = Executor::Named;

/// For all of the batch's rows, on the host.
at::Tensor values_for(const Input& input, const data::Batch& batch) {
  const auto matrix = [&](const std::vector<std::int64_t>& values, std::int64_t fallback) {
    const Shape shape{batch.rows, batch.length};
    return values.empty() ? host_tensor({fallback}).expand(shape) : host_tensor(values).view(shape);
  };
  switch (input.feed) {
    case Feed::kIds:
      return matrix(batch.input_ids, 0);
    case Feed::kMask:
      return matrix(batch.attention_mask, 1);
    case Feed::kTypes:
      return matrix(batch.token_type_ids, 0);
    case Feed::kPositions:
      return at::arange(batch.length, c10::kLong).expand({batch.rows, batch.length});
    case Feed::kLengths:
      return matrix(batch.attention_mask, 1).sum(1);
    case Feed::kFeatures: {
      const Shape shape{batch.rows, batch.length, input.info.shape->back().size.value()};
      const at::Tensor vectors =
          batch.features.empty() ? at::zeros(shape) : models::upload(batch.features, c10::kCPU).view(shape);
      return input.info.shape->size() == 2 ? vectors.flatten(1) : vectors;
    }
    case Feed::kEmptyCache: {
      Shape shape;
      for (const Dimension& one : *input.info.shape)
        shape.push_back(shape.empty() ? batch.rows : one.size.value_or(0));
      return at::zeros(shape);
    }
    case Feed::kFalse:
      break;
  }
  return at::zeros({1}, c10::kBool);
}

/// The inputs for `count` rows from `first` on. The batch's last row stands in for those that it lacks.
void feed(const Signature& signature, const data::Batch& batch, std::int64_t first, std::int64_t count,
          c10::Device device, Named& given) {
  const at::Tensor rows = at::arange(first, first + count, c10::kLong).clamp_max(batch.rows - 1);
  for (const Input& input : signature.inputs) {
    const at::Tensor all = values_for(input, batch);
    given[input.info.name] =
        input.feed == Feed::kFalse ? all : all.index_select(0, rows).to(device, scalar_type(input.info.type));
  }
}

/// Calls `run` with inputs and weights that are all zeros, and on the host. A program that picks rows
/// picks the first.
template <typename Run>
auto in_trial(const CompiledGraph& graph, c10::ScalarType dtype, std::int64_t rows, std::int64_t length,
              const Run& run) try {
  const c10::NoGradGuard no_grad;
  Named given;
  for (const auto& [name, weight] : graph.weights) given[name] = at::zeros({}, dtype).expand(weight->shape);
  feed(graph.signature, {.rows = rows, .length = length}, 0, rows, c10::kCPU, given);
  given[kPickedRows] = host_tensor({0});
  return run(given);
} catch (const Error& error) {
  throw InputError("it cannot take a batch of {} x {}: {}", rows, length, error.what());
}

Program with_picked_rows(const CompiledGraph& graph) {
  Program program = graph.program;
  pick_rows(program, std::ssize(graph.output_shape));
  return program;
}

class GraphModel : public models::Model {
 public:
  GraphModel(const CompiledGraph& graph, const models::BuildOptions& options)
      : graph_{.signature = graph.signature, .weights = graph.weights, .output_shape = graph.output_shape},
        options_(options),
        executor_(with_picked_rows(graph), options.device, options.gradient_checkpointing) {
    for (const std::string& name : executor_.program().parameter_order()) {
      const Tensor& weight = *graph.weights.at(name);
      parameters_.push_back({.name = name,
                             .tensor = models::without_values(weight.shape, options.device, options.dtype),
                             .decays = weight.weight->decays,
                             .origin = {.tied_names = weight.weight->aliases}});
    }
  }

  const std::vector<models::Parameter>& parameters() const override { return parameters_; }

  std::string base_prefix() const override { return ""; }

  models::Output forward(const data::Batch& batch, bool training) override {
    const models::LabelledTokens tokens = models::labelled_tokens(batch, options_.task);
    const at::Tensor logits = predicts_tokens() ? logits_of(batch, tokens.positions, batch.length, training)
                                                : logits_of(batch, axes_from(0, batch.rows), 1, training);
    return models::task_loss(options_.task, logits, batch, tokens, training);
  }

  std::int64_t activation_bytes(std::int64_t rows, std::int64_t length, bool training) const override {
    length = std::max(length, graph_.signature.fixed_length);
    const std::int64_t together = std::max<std::int64_t>(graph_.signature.fixed_rows, 1);
    if (!trials_.contains(length)) trials_[length] = measure(together, length);
    const Executor::Bytes& one = trials_[length];
    const std::int64_t runs = (rows + together - 1) / together;
    const std::int64_t labelled = options_.task == Task::kMaskedLm ? rows * length * 15 / 100
                                  : predicts_tokens()              ? rows * (length - 1)
                                                                   : 0;
    const auto logits =
        static_cast<std::int64_t>(labelled * graph_.output_shape.back() * c10::elementSize(options_.dtype));
    return (training ? runs * one.kept : 0) + std::max(runs * one.widest, logits);
  }

  models::Arithmetic arithmetic(std::int64_t length) const override {
    length = std::max(length, graph_.signature.fixed_length);
    const std::int64_t rows = std::max<std::int64_t>(graph_.signature.fixed_rows, 1);
    const Executor::Matmuls counts = in_trial(graph_, options_.dtype, rows, length, [&](const Named& given) {
      return executor_.multiplications(given);
    });
    return {.per_token = 6.0 * counts.in_body / (rows * length),
            .per_loss_term = 6.0 * counts.in_head,
            .per_token_pair = 6.0 * counts.in_attention / (rows * length * length)};
  }

 private:
  bool predicts_tokens() const {
    return options_.task == Task::kCausalLm || options_.task == Task::kMaskedLm;
  }

  Executor::Bytes measure(std::int64_t rows, std::int64_t length) const try {
    return in_trial(graph_, options_.dtype, rows, length,
                    [&](const Named& given) { return executor_.activation_bytes(given); });
  } catch (const InputError& error) {
    throw InputError(
        "the data's longest row does not fit the graph: {}. Use shorter rows, or set max_seq_length or "
        "block_size",
        error.what());
  }

  /// `wanted` counts through the output's rows, of which each of the batch's has `per_row`.
  at::Tensor logits_of(const data::Batch& batch, const Shape& wanted, std::int64_t per_row,
                       bool training) const {
    const std::int64_t together = graph_.signature.fixed_rows > 0 ? graph_.signature.fixed_rows : batch.rows;
    Named given;
    for (const models::Parameter& parameter : parameters_) given[parameter.name] = parameter.tensor;
    Tensors parts;
    for (std::int64_t first = 0; first < batch.rows; first += together) {
      feed(graph_.signature, batch, first, together, options_.device, given);
      Shape picked(std::ranges::lower_bound(wanted, first * per_row),
                   std::ranges::lower_bound(wanted, (first + together) * per_row));
      for (std::int64_t& row : picked) row -= first * per_row;
      given[kPickedRows] = models::upload(picked, options_.device);
      parts.push_back(executor_.run(given, {.training = training})[0]);
    }
    return parts.size() == 1 ? parts[0] : at::cat(parts);
  }

  /// Without its program, which the executor has.
  CompiledGraph graph_;
  models::BuildOptions options_;
  Executor executor_;
  std::vector<models::Parameter> parameters_;
  /// By length.
  mutable std::map<std::int64_t, Executor::Bytes> trials_;
};

}  // namespace

Shape try_graph(const CompiledGraph& graph, std::int64_t rows, std::int64_t length) {
  const at::Tensor result = in_trial(graph, c10::kFloat, rows, length, [&](const Named& given) {
    return Executor(graph.program, c10::kCPU).run(given, {.trial = true})[0];
  });
  if (!result.is_floating_point()) {
    throw InputError(
        "its output is of integers, which have no gradient; export it with its logits as an output");
  }
  return result.sizes().vec();
}

std::unique_ptr<models::Model> build(const CompiledGraph& graph, const models::BuildOptions& options) {
  return std::make_unique<GraphModel>(graph, options);
}

}  // namespace shardrun::onnx
