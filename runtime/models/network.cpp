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

at::Tensor key_mask(const data::Batch& batch, const BuildOptions& options) {
  if (batch.attention_mask.empty()) return {};
  std::vector<float> mask(batch.attention_mask.size(), 0);
  for (std::int64_t i = 0; i < std::ssize(mask); ++i) {
    if (batch.attention_mask[i] == 0) mask[i] = -std::numeric_limits<float>::infinity();
  }
  return upload(mask, options.device).view({batch.rows, 1, 1, batch.length});
}

/// See Pass::plain_padding.
bool has_plain_padding(const data::Batch& batch, const std::vector<std::int64_t>& labelled) {
  const std::vector<std::int64_t>& real = batch.attention_mask;
  if (real.empty()) return true;
  for (std::int64_t i = 0; i < std::ssize(real); ++i) {
    if (i % batch.length == 0 ? real[i] == 0 : real[i] != 0 && real[i - 1] == 0) return false;
  }
  return std::ranges::all_of(labelled, [&](std::int64_t position) { return real[position] != 0; });
}

class Network : public Model {
 public:
  Network(const Assembly& assembly, const BuildOptions& options)
      : base_prefix_(assembly.architecture->base_prefix), blocks_(assembly.blocks), options_(options) {
    for (const Blueprint::Entry& entry : assembly.blueprint.entries()) {
      parameters_.push_back({entry.parameter.name,
                             without_values(entry.parameter.shape, options.device, options.dtype),
                             entry.decays, entry.origin});
    }
  }

  const std::vector<Parameter>& parameters() const override { return parameters_; }

  std::string base_prefix() const override { return base_prefix_; }

  Output forward(const data::Batch& batch, bool training) override {
    const LabelledTokens tokens = labelled_tokens(batch, options_.task);
    const Pass pass = {.parameters = &parameters_,
                       .batch = &batch,
                       .rows = batch.rows,
                       .length = batch.length,
                       .training = training,
                       .recompute = options_.gradient_checkpointing && c10::GradMode::is_enabled(),
                       .key_mask = key_mask(batch, options_),
                       .plain_padding = has_plain_padding(batch, tokens.positions),
                       .labelled = upload(tokens.positions, options_.device),
                       .tied_gradient = std::make_shared<at::Tensor>()};
    const at::Tensor logits = blocks_->forward({}, pass);
    if (options_.task == Task::kRegression) return regression_loss(logits, batch.targets, training);
    return classification_loss(logits, options_.task == Task::kClassification ? batch.labels : tokens.labels,
                               training);
  }

  std::int64_t activation_bytes(std::int64_t rows, std::int64_t length, bool training) const override {
    Extent extent = {
        .rows = rows,
        .length = length,
        .labelled = options_.task == Task::kMaskedLm ? rows * length * 15 / 100 : rows * (length - 1),
        .device = options_.device,
        .dtype = options_.dtype,
        .recompute = options_.gradient_checkpointing,
        .tokens = rows * length};
    // The loss adds nothing: it overwrites the logits with their gradient, which the last block counts.
    const Footprint footprint = blocks_->footprint(extent);
    return training ? footprint.peak : extent.widest;
  }

 private:
  std::string base_prefix_;
  BlockPtr blocks_;
  BuildOptions options_;
  std::vector<Parameter> parameters_;
};

}  // namespace

std::unique_ptr<Model> build(const Description& description, const BuildOptions& options) {
  return std::make_unique<Network>(assemble(description.config_json, options.task), options);
}

}  // namespace shardrun::models
