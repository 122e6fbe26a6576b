// The one implementation of Model: an architecture's blocks, and a task's loss on their logits.

#include <limits>

#include <c10/core/GradMode.h>

#include "runtime/models/architecture.h"
#include "runtime/models/block.h"
#include "runtime/models/loss.h"
#include "runtime/models/pretrained.h"

namespace shardrun::models {
namespace {

using config::Task;

at::Tensor key_mask(const data::Batch& batch, c10::Device device) {
  std::vector<float> mask(batch.attention_mask.size(), 0);
  for (std::int64_t i = 0; i < std::ssize(mask); ++i) {
    if (batch.attention_mask[i] == 0) mask[i] = -std::numeric_limits<float>::infinity();
  }
  return upload(mask, device).view({batch.rows, 1, 1, batch.length});
}

/// See Note [Padding is left out].
bool can_pack(const data::Batch& batch, const std::vector<std::int64_t>& labelled) {
  const std::vector<std::int64_t>& real = batch.attention_mask;
  for (std::int64_t i = 0; i < std::ssize(real); ++i) {
    if (i % batch.length == 0 ? real[i] == 0 : real[i] != 0 && real[i - 1] == 0) return false;
  }
  return std::ranges::all_of(labelled, [&](std::int64_t position) { return real[position] != 0; });
}

/// `labelled` are the positions that predict a label, among the batch's rows x length.
Pass make_pass(const std::vector<Parameter>& parameters, const BuildOptions& options,
               const data::Batch& batch, const std::vector<std::int64_t>& labelled, bool training) {
  const bool padded = std::ranges::count(batch.attention_mask, 0) > 0;
  const bool packed = padded && can_pack(batch, labelled);
  std::vector<std::int64_t> starts;
  std::vector<std::int64_t> positions;
  for (std::int64_t i = 0; i < batch.rows * batch.length; ++i) {
    if (i % batch.length == 0) starts.push_back(std::ssize(positions));
    if (!packed || batch.attention_mask[i] != 0) positions.push_back(i);
  }
  starts.push_back(std::ssize(positions));
  std::vector<std::int64_t> labelled_tokens = labelled;
  for (std::int64_t& token : labelled_tokens) token = starts[token / batch.length] + token % batch.length;

  return {.parameters = &parameters,
          .batch = &batch,
          .rows = batch.rows,
          .length = batch.length,
          .training = training,
          .recompute = options.gradient_checkpointing && c10::GradMode::is_enabled(),
          .key_mask = padded ? key_mask(batch, options.device) : at::Tensor(),
          .starts = upload(starts, c10::kCPU),
          .device_starts = packed ? upload(starts, options.device).to(c10::kInt) : at::Tensor(),
          .positions = packed ? upload(positions, options.device) : at::Tensor(),
          .labelled = upload(labelled_tokens, options.device),
          .tied_gradient = std::make_shared<at::Tensor>()};
}

class Network : public Model {
 public:
  Network(const Assembly& assembly, const BuildOptions& options)
      : base_prefix_(assembly.architecture->base_prefix),
        blocks_(assembly.blocks),
        entries_(assembly.blueprint.entries()),
        options_(options) {
    std::vector<std::string> names;
    for (const Blueprint::Entry& entry : entries_) {
      parameters_.push_back({entry.parameter.name,
                             without_values(entry.parameter.shape, options.device, options.dtype),
                             entry.decays, entry.origin});
      parameters_.back().tensor.set_requires_grad(!entry.frozen);
      names.push_back(entry.parameter.name);
    }
    if (const auto& lora = assembly.blueprint.lora()) lora->check(names);
  }

  const std::vector<Parameter>& parameters() const override { return parameters_; }

  std::string base_prefix() const override { return base_prefix_; }

  Output forward(const data::Batch& batch, bool training) override {
    const LabelledTokens tokens = labelled_tokens(batch, options_.task);
    Pass pass = make_pass(parameters_, options_, batch, tokens.positions, training);
    if (training && c10::GradMode::is_enabled() && !tokens.labels.empty()) {
      pass.labels = upload(tokens.labels, options_.device);
      pass.loss_weight = loss_weight_;
    }
    const at::Tensor logits = blocks_->forward({}, pass);
    if (logits.dim() == 0) return {.loss_sum = logits};
    return task_loss(options_.task, logits, batch, tokens, training);
  }

  void expect_loss_weight(double weight) override { loss_weight_ = weight; }

  std::int64_t activation_bytes(std::int64_t rows, std::int64_t length, bool training) const override {
    Extent extent = extent_of(rows, length);
    // The loss adds nothing: it overwrites the logits with their gradient, which the last block counts.
    const Footprint footprint = blocks_->footprint(extent);
    return training ? footprint.peak : extent.widest;
  }

  Arithmetic arithmetic(std::int64_t length) const override {
    Extent extent = extent_of(1, length);
    blocks_->footprint(extent);
    Arithmetic result{.per_token_pair = 12.0 * extent.attention_width};
    bool after_trained = false;
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      const Blueprint::Entry& entry = entries_[i];
      const at::Tensor& weight = parameters_[i].tensor;
      after_trained |= weight.requires_grad();
      if (weight.dim() < 2 || (entry.is_embedding && !entry.is_vocabulary)) continue;
      // A weight takes part in up to three matmuls: for the output, the input's gradient and its own
      // gradient.
      const int matmuls = weight.requires_grad() ? 3 : after_trained || entry.is_vocabulary ? 2 : 1;
      const bool in_head = entry.is_vocabulary || !entry.origin.in_body;
      (in_head ? result.per_loss_term : result.per_token) += 2.0 * matmuls * weight.numel();
    }
    return result;
  }

 private:
  Extent extent_of(std::int64_t rows, std::int64_t length) const {
    return {.rows = rows,
            .length = length,
            .labelled = options_.task == Task::kMaskedLm ? rows * length * 15 / 100 : rows * (length - 1),
            .device = options_.device,
            .dtype = options_.dtype,
            .recompute = options_.gradient_checkpointing,
            .tokens = rows * length};
  }

  std::string base_prefix_;
  BlockPtr blocks_;
  std::vector<Blueprint::Entry> entries_;
  BuildOptions options_;
  std::vector<Parameter> parameters_;
  double loss_weight_ = 1;
};

}  // namespace

std::unique_ptr<Model> build(const Description& description, const BuildOptions& options) {
  return std::make_unique<Network>(assemble(description.config_json, options.task, options.lora), options);
}

}  // namespace shardrun::models
