#include "worker/checkpoints/run_identity.h"

#include <algorithm>
#include <array>
#include <set>
#include <string_view>
#include <utility>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "runtime/base/files.h"
#include "runtime/checkpoint/checksum.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/safetensors.h"
#include "runtime/onnx/file/graph_export.h"

namespace shardrun::worker {
namespace {

namespace fs = std::filesystem;
using checkpoint::Manifest;
using nlohmann::json;

// These names and values are in checkpoints, so they must not change.
constexpr const char* kSource = "model_name_or_path";
constexpr const char* kWeights = "pretrained_weights";
constexpr const char* kData = "training_data";
constexpr const char* kTask = "task";
constexpr const char* kMicroBatch = "per_device_train_batch_size";
constexpr const char* kOptimizer = "optimizer";
constexpr std::array kTaskNames{"classification", "regression", "causal_lm", "masked_lm"};
constexpr std::array kOptimizerNames{"adam", "lamb", "lion", "adagrad", "sgd"};
/// With the global batch, they decide which samples each step takes.
constexpr std::array kSampleOrder{"seed", "data_seed", "train_sampling_strategy", "dataloader_drop_last"};

constexpr const char* kExportRecord = ".shardrun/export.json";

/// They say where config.json came from or how to run inference, not what the model is.
constexpr std::array<std::string_view, 13> kIdleConfigKeys{"name_or_path",
                                                           "transformers_version",
                                                           "dtype",
                                                           "torch_dtype",
                                                           "use_cache",
                                                           "return_dict",
                                                           "output_attentions",
                                                           "output_hidden_states",
                                                           "attn_implementation",
                                                           "gradient_checkpointing",
                                                           "finetuning_task",
                                                           "task_specific_params",
                                                           "tokenizer_class"};

bool is_replaced_by_export(const RunDescription& run, const fs::path& output_dir) {
  return checkpoint::same_folder(run.weights_folder, output_dir) &&
         (!run.graph || run.graph->file.filename() == onnx::kGraphFile);
}

/// A hash of a few values from each tensor: quick at any size, and the same wherever the folder is and
/// however it is split into files.
std::string weights_fingerprint(const RunDescription& run, const fs::path& output_dir) {
  constexpr std::int64_t kSampleNumel = 256;
  const fs::path& folder = run.weights_folder;
  if (is_replaced_by_export(run, output_dir)) return "in output_dir";
  if (run.graph) return run.graph->fingerprint;
  if (folder.empty() || !checkpoint::ModelWeights::exist(folder)) return "none";
  const checkpoint::ModelWeights weights(folder);
  checkpoint::Checksum checksum;
  std::vector<float> sample;
  for (const auto& [name, tensor] : weights.tensors()) {
    if (!tensor.readable()) continue;
    checksum.add(name);
    sample.resize(std::min(kSampleNumel, tensor.numel));
    const std::int64_t last = tensor.numel - std::ssize(sample);
    for (const std::int64_t begin : {std::int64_t{0}, last / 2, last}) {
      weights.read(name, begin, sample);
      checksum.add(std::as_bytes(std::span(sample)));
    }
  }
  return checksum.text();
}

std::string fact(const Manifest& manifest, const std::string& name) {
  const auto found = manifest.run.find(name);
  return found == manifest.run.end() ? "unrecorded" : found->second;
}

std::string show(const json& value) {
  constexpr std::size_t kWidth = 60;
  const std::string text = value.is_null() ? "unset" : value.dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() <= kWidth ? text : text.substr(0, kWidth) + "...";
}

std::string config_difference(const std::string& saved_text, const std::string& own_text) {
  json saved = json::parse(saved_text);
  json own = json::parse(own_text);
  std::set<std::string> keys;
  for (const json* config : {&saved, &own}) {
    for (const auto& item : config->items()) keys.insert(item.key());
  }
  // Two architectures differ in most keys, and this one says why.
  if (saved["model_type"] != own["model_type"]) keys = {"model_type"};
  for (const std::string& key : keys) {
    if (key.starts_with('_') || std::ranges::count(kIdleConfigKeys, key) > 0 || saved[key] == own[key])
      continue;
    return fmt::format("{} in config.json is {} there and {} here", key, show(saved[key]), show(own[key]));
  }
  return "";
}

std::string shape_difference(const Manifest& manifest, const std::vector<ParameterShape>& parameters) {
  std::map<std::string, std::vector<std::int64_t>> saved;
  for (const checkpoint::TensorRecord& tensor : manifest.tensors)
    saved[tensor.parameter.name] = tensor.parameter.shape;
  for (const auto& [name, shape] : parameters) {
    const auto there = saved.extract(name);
    if (!there) return fmt::format("it has no parameter {}", name);
    if (there.mapped() != shape)
      return fmt::format("{} has shape {} there and {} here", name, there.mapped(), shape);
  }
  return saved.empty() ? "" : fmt::format("this job's has no parameter {}", saved.begin()->first);
}

}  // namespace

RunIdentity::RunIdentity(const config::Job& job, RunDescription run, std::vector<std::string> slots)
    : run_(std::move(run)),
      slots_(std::move(slots)),
      facts_{{kSource, job.model.name_or_path},
             {kWeights, weights_fingerprint(run_, job.output_dir)},
             {kData, fmt::format("{:016x}", run_.data_fingerprint)},
             {kTask, kTaskNames.at(static_cast<int>(run_.task))},
             {kMicroBatch, std::to_string(run_.micro_batch)},
             {kOptimizer, kOptimizerNames.at(static_cast<int>(run_.optimizer))},
             {kSampleOrder[0], std::to_string(run_.seed)},
             {kSampleOrder[1], std::to_string(job.data.seed)},
             {kSampleOrder[2], job.data.shuffle ? "random" : "sequential"},
             {kSampleOrder[3], job.data.drop_last ? "true" : "false"}} {}

std::string RunIdentity::model_difference(const checkpoint::Reader& checkpoint) const {
  const Manifest& manifest = checkpoint.manifest();
  if (fact(manifest, kTask) != facts_.at(kTask)) {
    return fmt::format("the task is {} there and {} here", fact(manifest, kTask), facts_.at(kTask));
  }
  std::string difference =
      config_difference(read_file(checkpoint.folder() / checkpoint::kConfigFile), run_.config_json);
  if (difference.empty()) difference = shape_difference(manifest, run_.parameters);
  if (difference.empty() && fact(manifest, kWeights) != facts_.at(kWeights)) {
    difference = fact(manifest, kSource) == facts_.at(kSource)
                     ? fmt::format("the pretrained weights in {} have changed since", facts_.at(kSource))
                     : fmt::format("it began from {}, and {} has other weights", fact(manifest, kSource),
                                   facts_.at(kSource));
  }
  return difference;
}

std::string RunIdentity::training_difference(const Manifest& manifest) const {
  for (const char* setting : kSampleOrder) {
    if (fact(manifest, setting) == facts_.at(setting)) continue;
    return fmt::format("was trained with {} {}, and this job's {} would repeat and skip samples", setting,
                       fact(manifest, setting), facts_.at(setting));
  }
  if (fact(manifest, kData) != facts_.at(kData)) {
    return "was trained on other data: the rows of train_file, the tokenizer, or a setting that shapes rows "
           "(such as max_seq_length, block_size or max_train_samples) has changed";
  }
  if (manifest.global_batch != run_.global_batch) {
    return fmt::format(
        "was trained with a global batch of {}, and this job's {} would repeat or skip samples",
        manifest.global_batch, run_.global_batch);
  }
  // A frozen parameter has only its master, so the fullest tensor shows what the optimizer kept.
  const auto fullest = std::ranges::max_element(
      manifest.tensors, {}, [](const checkpoint::TensorRecord& one) { return one.slots.size(); });
  if (fullest != manifest.tensors.end() && !std::ranges::is_permutation(fullest->slots, slots_)) {
    return fmt::format("holds the state of the optimizer {} ({}), and this job's {} keeps ({})",
                       fact(manifest, kOptimizer), fmt::join(fullest->slots, ", "), facts_.at(kOptimizer),
                       fmt::join(slots_, ", "));
  }
  return "";
}

void RunIdentity::check(const checkpoint::Reader& checkpoint, const Notify& notify) const {
  const Manifest& manifest = checkpoint.manifest();
  std::string difference = model_difference(checkpoint);
  difference = difference.empty() ? training_difference(manifest) : "is of another model: " + difference;
  if (!difference.empty()) {
    throw InputError(
        "{} {}. To continue that run, undo the change; to start a new one, use another output_dir or "
        "set overwrite_output_dir, with no resume_from_checkpoint",
        checkpoint.folder().string(), difference);
  }
  for (const char* setting : {kMicroBatch, kOptimizer}) {
    if (fact(manifest, setting) == facts_.at(setting)) continue;
    notify(fmt::format("{} was {} and is now {}, so the losses may not follow the earlier run's", setting,
                       fact(manifest, setting), facts_.at(setting)));
  }
}

void RunIdentity::record_export(const fs::path& output_dir) const {
  write_file_atomically(output_dir / kExportRecord,
                        json(facts_).dump(-1, ' ', false, json::error_handler_t::replace));
}

void RunIdentity::check_export(const fs::path& output_dir) const {
  const auto has = [&](const char* name) { return fs::exists(output_dir / name); };
  if (is_replaced_by_export(run_, output_dir) || !has(kExportRecord) || !has(checkpoint::kConfigFile) ||
      !(has(checkpoint::kWeightsFile) || has(onnx::kGraphFile)))
    return;
  const json record = json::parse(read_file(output_dir / kExportRecord), nullptr, /*allow_exceptions=*/false);
  const std::string config = read_file(output_dir / checkpoint::kConfigFile);
  const auto differs = [&](const char* name) {
    return !record.contains(name) || record[name] != facts_.at(name);
  };
  std::string difference = json::accept(config) ? config_difference(config, run_.config_json) : "";
  if (difference.empty() && differs(kWeights)) difference = "it began from other weights";
  if (difference.empty() && differs(kData)) difference = "it was trained on other data";
  if (difference.empty()) return;
  throw InputError(
      "{} holds the finished model of another run: {}. Use another output_dir, or set overwrite_output_dir",
      output_dir.string(), difference);
}

void RunIdentity::inherit(const Manifest& manifest) {
  for (const char* name : {kSource, kWeights}) facts_[name] = fact(manifest, name);
}

}  // namespace shardrun::worker
