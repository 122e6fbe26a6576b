#include "runtime/hosted/model.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include <ATen/Context.h>
#include <ATen/ops/binary_cross_entropy_with_logits.h>
#include <ATen/ops/zeros.h>
#include <nlohmann/json.hpp>

#include "runtime/checkpoint/safetensors.h"
#include "runtime/hosted/split_batch.h"
#include "runtime/models/loss.h"
#include "runtime/ops/cross_entropy.h"
#include "runtime/ops/upload.h"

namespace shardrun::hosted {
namespace {

using config::Task;
using nlohmann::json;

/// What a pass costs by itself, in tokens: Python's time, and the reading of every weight.
constexpr std::int64_t kPassTokensOnCpu = 64;
constexpr std::int64_t kPassTokensOnGpu = 1024;

bool predicts_words(Task task) {
  return task == Task::kCausalLm || task == Task::kMaskedLm || task == Task::kSeq2Seq;
}

bool labels_tokens(Task task) { return predicts_words(task) || task == Task::kTokenClassification; }

/// The caller seeds only the device's generator, and LayerDrop draws on the host.
void seed_host_like(c10::Device device) {
  at::Generator host = at::globalContext().defaultGenerator(c10::kCPU);
  const std::lock_guard lock(host.mutex());
  host.set_current_seed(at::globalContext().defaultGenerator(device).current_seed());
}

models::Output multi_label_loss(const at::Tensor& logits, const data::Batch& batch) {
  const at::Tensor targets = ops::upload(batch.targets, logits.device()).view_as(logits);
  const at::Tensor loss = at::binary_cross_entropy_with_logits(logits.to(at::kFloat), targets);
  return {.loss_sum = loss.mul(batch.rows), .logits = logits};
}

}  // namespace

Model::Model(const json& built, const Tensors& tensors, const models::BuildOptions& options,
             std::int64_t packed_tokens)
    : object_(built.at("object")),
      options_(options),
      packed_tokens_(packed_tokens),
      base_prefix_(built.at("base_prefix")) {
  for (const json& entry : built.at("parameters")) {
    models::Parameter parameter{.name = entry.at("name"), .decays = entry.at("decays")};
    parameter.tensor = tensors.at(parameter.name);
    parameter.origin.tied_names = entry.at("tied_names");
    parameter.origin.in_body = entry.at("in_body");
    parameter.origin.transposed = entry.at("transposed");
    parameter.origin.fallback_name = entry.at("untied_from");
    parameters_.push_back(std::move(parameter));
  }
}

Tensors Model::inputs_of(const data::Batch& batch) const {
  const auto matrix = [&](const std::vector<std::int64_t>& values) {
    return ops::upload(values, options_.device).view({batch.rows, -1});
  };
  Tensors inputs{{"input_ids", matrix(batch.input_ids)}};
  if (!batch.attention_mask.empty()) inputs["attention_mask"] = matrix(batch.attention_mask);
  if (!batch.token_type_ids.empty()) inputs["token_type_ids"] = matrix(batch.token_type_ids);
  if (predicts_words(options_.task) && !batch.labels.empty()) inputs["labels"] = matrix(batch.labels);
  return inputs;
}

models::Output Model::run(const data::Batch& batch, bool training) {
  const Task task = options_.task;
  // Labels that stand where they are predicted are found as a masked language model's are.
  models::LabelledTokens tokens;
  if (labels_tokens(task))
    tokens = models::labelled_tokens(batch, task == Task::kCausalLm ? task : Task::kMaskedLm);
  if (predicts_words(task) && tokens.labels.empty())
    return {.loss_sum = at::zeros({}, at::TensorOptions(at::kFloat).device(options_.device))};

  Tensors tensors = inputs_of(batch);
  if (labels_tokens(task)) tensors["positions"] = ops::upload(tokens.positions, options_.device);
  if (training && !options_.device.is_cpu()) seed_host_like(options_.device);
  call(object_, "forward", {{"training", training}}, &tensors);

  models::Output output;
  if (const auto mean = tensors.find("loss"); mean != tensors.end()) {
    output.loss_sum = mean->second.mul(std::ssize(tokens.labels));
    if (!training)
      output.correct = tensors.at("logits").argmax(1).eq(ops::upload(tokens.labels, options_.device)).sum();
    return output;
  }
  const at::Tensor& logits = tensors.at("logits");
  output = task == Task::kMultiLabel ? multi_label_loss(logits, batch)
                                     : models::task_loss(task, logits, batch, tokens, training);
  if (training || predicts_words(task)) output.logits.reset();
  return output;
}

models::Output Model::forward(const data::Batch& batch, bool training) {
  if (training || packed_tokens_ == 0) return run(batch, training);
  models::Output total;
  const auto add = [](at::Tensor& sum, const at::Tensor& term) {
    if (term.defined()) sum = sum.defined() ? sum.add(term) : term;
  };
  for (const data::Batch& part : split(batch)) {
    const models::Output output = run(part, training);
    add(total.loss_sum, output.loss_sum);
    add(total.correct, output.correct);
  }
  return total;
}

void Model::probe(const Notify& notify) {
  const json found = call(object_, "probe", json::object());
  separable_length_ = found.at("separable_length");
  if (found.at("sees_ahead")) {
    notify(
        "this model's logits depend on the tokens that follow, so it sees what it is to predict; check that "
        "config.json makes it a decoder");
  }
}

std::vector<data::Batch> Model::split(data::Batch batch) const {
  if (packed_tokens_ == 0 || batch.length > separable_length_) return {std::move(batch)};
  return split_batch(batch, options_.device.is_cpu() ? kPassTokensOnCpu : kPassTokensOnGpu, packed_tokens_);
}

std::vector<std::vector<std::int64_t>> Model::generate(const data::Batch& batch,
                                                       const models::Generation& options) {
  json settings = json::object();
  const auto set = [&](const char* name, std::optional<std::int64_t> value) {
    if (value) settings[name] = *value;
  };
  set("max_length", options.max_length);
  set("num_beams", options.beams);
  set("decoder_start_token_id", options.start_id);
  set("forced_bos_token_id", options.forced_first_id);
  Tensors tensors = inputs_of(batch);
  tensors.erase("labels");
  return call(object_, "generate", {{"settings", settings}}, &tensors).at("ids");
}

std::int64_t Model::activation_bytes(std::int64_t rows, std::int64_t length, bool training) const {
  if (footprints_.empty()) {
    const json measured = call(object_, "footprints", json::object());
    for (const bool trains : {false, true}) {
      const json& one = measured.at(trains ? "training" : "evaluation");
      footprints_[trains] = {one.at("fixed"), one.at("per_token"), one.at("per_token_pair"),
                             one.at("per_logit_row")};
    }
    trace_failure_ = measured.at("failure");
  }
  const Footprint& footprint = footprints_.at(training);
  const double tokens = static_cast<double>(rows) * static_cast<double>(length);
  const double labelled = options_.task == Task::kMaskedLm ? 0.15 * tokens : tokens;
  const double bytes = footprint.fixed + footprint.per_token * tokens +
                       footprint.per_token_pair * tokens * static_cast<double>(length) +
                       footprint.per_logit_row * labelled;
  return std::llround(std::min(bytes, 1e18));
}

models::Arithmetic Model::arithmetic(std::int64_t /*length*/) const {
  const json counted = call(object_, "arithmetic", json::object());
  return {counted.at("per_token"), counted.at("per_loss_term"), counted.at("per_token_pair")};
}

StateReader Model::initial_weights(const models::WeightOptions& options, const Notify& notify) const {
  if (checkpoint::ModelWeights::exist(options.folder)) {
    const json notes = call(object_, "check_weights",
                            {{"trains", options.trains},
                             {"given", options.given},
                             {"ignore_mismatched_sizes", options.ignore_mismatched_sizes}});
    for (const json& note : notes.at("notes")) notify(note);
  } else {
    // This decides whether the folder is meant to train from scratch.
    models::initial_weights(*this, options, notify);
  }
  return [object = object_](const StateRange& range, std::span<float> out) {
    if (out.empty()) return;
    Tensors tensors;
    call(object, "read_weight", {{"name", range.parameter}, {"begin", range.begin}, {"numel", out.size()}},
         &tensors);
    const at::Tensor& values = tensors.at("values");
    TORCH_CHECK(values.numel() == std::ssize(out), "the initial values of ", range.parameter, " are too few");
    std::copy_n(values.const_data_ptr<float>(), out.size(), out.begin());
  };
}

models::StoredNames Model::stored_names() const {
  return call(object_, "stored_names", json::object()).at("names");
}

json Model::adapted_parameters() const { return call(object_, "adapted_parameters", json::object()); }

Tensors Model::buffers() const {
  Tensors tensors;
  call(object_, "buffers", json::object(), &tensors);
  return tensors;
}

}  // namespace shardrun::hosted
