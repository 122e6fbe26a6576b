#include "worker/train/checkpoints/run_identity.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <set>
#include <string_view>
#include <utility>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "runtime/base/files.h"
#include "runtime/checkpoint/checksum.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/safetensors.h"
#include "runtime/config/keys.h"
#include "runtime/onnx/file/graph_export.h"
#include "runtime/onnx/trainable_graph.h"
#include "runtime/optim/schedule.h"
#include "worker/train/checkpoints/adapter_export.h"
#include "worker/train/early_stopping.h"
#include "worker/train/optimizer_groups.h"

namespace shardrun::worker {
namespace {

namespace fs = std::filesystem;
using checkpoint::kRunId;
using checkpoint::Manifest;
using nlohmann::json;

// These names and values are in checkpoints, so they must not change.
constexpr const char* kSource = "model_name_or_path";
constexpr const char* kWeights = "pretrained_weights";
constexpr const char* kData = "training_data";
constexpr const char* kTask = "task";
constexpr const char* kMicroBatch = "per_device_train_batch_size";
constexpr const char* kOptimizer = "optimizer";
constexpr const char* kAdapter = "adapter";
constexpr const char* kInPlace = "in output_dir";
constexpr const char* kBestModel = "exported_model";
constexpr std::string_view kCommitOf = "commit of ";
/// With the global batch, they decide which samples each step takes.
constexpr std::array kSampleOrder{"seed", "data_seed", "train_sampling_strategy", "dataloader_drop_last"};

/// They say where config.json came from, how to run inference or what to call the classes, not what the model
/// is. The shapes and the data's fingerprint cover the classes' number and ids.
constexpr std::array<std::string_view, 17> kIdleConfigKeys{"auto_map",
                                                           "custom_pipelines",
                                                           "id2label",
                                                           "label2id",
                                                           "name_or_path",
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

/// A hash of a few values from each tensor: quick at any size, and the same wherever the folder is and
/// however it is split into files.
std::string weights_fingerprint(const Workload& run) {
  constexpr std::int64_t kSampleNumel = 256;
  const fs::path& folder = run.weights_folder;
  if (run.graph) return run.graph->fingerprint();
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

std::string show(const json& value) {
  constexpr std::size_t kWidth = 60;
  const std::string text = value.is_null() ? "unset" : value.dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() <= kWidth ? text : text.substr(0, kWidth) + "...";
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

/// Checkpoints of the first release hold no settings, but the metrics beside them show the schedule.
std::vector<std::string> rate_changes(const checkpoint::Reader& checkpoint, const config::Job& job) {
  const Manifest& manifest = checkpoint.manifest();
  const std::int64_t before = manifest.applied_steps - (manifest.skipped_in_a_row > 0 ? 0 : 1);
  const double rate = optim::scheduled(job.engine.optimizer, job.schedule, before).learning_rate;
  std::ifstream metrics(checkpoint.folder() / "../metrics.jsonl");
  for (std::string line; std::getline(metrics, line);) {
    if (!line.starts_with(fmt::format("{{\"step\":{},", manifest.step)) || !json::accept(line)) continue;
    const json was = json::parse(line)["learning_rate"];
    if (!was.is_number() || std::abs(was.get<double>() - rate) <= 1e-9 * rate) break;
    return {fmt::format("the learning rate of step {} was {:g} and would now be {:g}", manifest.step,
                        was.get<double>(), rate)};
  }
  return {};
}

}  // namespace

std::string run_id(const RunFacts& facts) {
  if (const auto found = facts.find(kRunId); found != facts.end()) return found->second;
  checkpoint::Checksum checksum;
  for (const char* name : {kWeights, kData, kTask, kOptimizer}) checksum.add(fact(facts, name));
  for (const char* name : kSampleOrder) checksum.add(fact(facts, name));
  return checksum.text();
}

Commits commits_in(const RunFacts& facts) { return facts_under(facts, kCommitOf); }

bool trains_in_place(const Workload& run) {
  return checkpoint::same_folder(run.weights_folder, run.job.output_dir) &&
         (!run.graph || run.graph->file().filename() == onnx::kGraphFile);
}

RunIdentity::RunIdentity(const Workload& run, const TrainingSettings& settings, std::string exported_config,
                         const std::string& base_checksum)
    : run_(run),
      settings_(settings),
      exported_config_(std::move(exported_config)),
      facts_{{kWeights, weights_fingerprint(run) + base_checksum},
             {kData, fmt::format("{:016x}", run.data.train->fingerprint())},
             {kTask, config::name_of(run.data.task)},
             {kOptimizer, optimizer_name(run.job)},
             {kSampleOrder[0], std::to_string(run.job.seed)},
             {kSampleOrder[1], std::to_string(run.job.data.seed)},
             {kSampleOrder[2], run.job.data.shuffle ? "random" : "sequential"},
             {kSampleOrder[3], run.job.data.drop_last ? "true" : "false"}} {
  if (run.adapter) facts_[kAdapter] = describe_adapter(run);
  settings.add_to(facts_, run.job.batch.global);
  json config = json::parse(run.description.config_json);
  for (const std::string_view key : kIdleConfigKeys) config.erase(key);
  RunFacts named = facts_;
  named.erase(TrainingSettings::kWrittenBatch);
  facts_[kRunId] = checkpoint::checksum_of(
      json::array({named, config}).dump(-1, ' ', false, json::error_handler_t::replace));
  facts_[kSource] = run.job.model.name_or_path;
  for (const auto& [name, commit] : run.commits) facts_[std::string(kCommitOf) + name] = commit;
  facts_[kMicroBatch] = std::to_string(run.job.batch.micro);
  const config::BestConfig& best = run.job.best;
  facts_[kBestModel] =
      best.load_at_end
          ? fmt::format("the one with the {} {}", best.greater_is_better ? "highest" : "lowest", best.metric)
          : "the last one";
  if (trains_in_place(run)) facts_[kWeights] = kInPlace;
}

std::string RunIdentity::config_difference(const std::string& saved_json) const {
  json saved = json::parse(saved_json);
  json own = json::parse(run_.description.config_json);
  // An export aligns the special tokens' ids with the tokenizer's.
  json exported = json::parse(exported_config_);
  std::set<std::string> keys;
  for (const json* config : {&saved, &own}) {
    for (const auto& item : config->items()) keys.insert(item.key());
  }
  // Two architectures differ in most keys, and this one says why.
  if (saved["model_type"] != own["model_type"]) keys = {"model_type"};
  for (const std::string& key : keys) {
    const bool idle = key.starts_with('_') || std::ranges::count(kIdleConfigKeys, key) > 0;
    if (idle || saved[key] == own[key] || saved[key] == exported[key]) continue;
    return fmt::format("{} in config.json is {} there and {} here", key, show(saved[key]), show(own[key]));
  }
  return "";
}

std::string RunIdentity::model_difference(const checkpoint::Reader& checkpoint) const {
  const Manifest& manifest = checkpoint.manifest();
  if (fact(manifest.run, kTask) != facts_.at(kTask)) {
    return fmt::format("the task is {} there and {} here", fact(manifest.run, kTask), facts_.at(kTask));
  }
  std::string difference = config_difference(read_file(checkpoint.folder() / checkpoint::kConfigFile));
  if (const std::string was = fact(manifest.run, kAdapter, "none"), is = fact(facts_, kAdapter, "none");
      difference.empty() && was != is) {
    difference = fmt::format("the adapter is [{}] there and [{}] here", was, is);
  }
  // Which tensors the checkpoint of an adapter holds depends on the base, so that is compared first.
  const bool same_weights = fact(manifest.run, kWeights) == facts_.at(kWeights);
  if (difference.empty() && (same_weights || !run_.adapter))
    difference = shape_difference(manifest, saved_shapes(run_));
  if (difference.empty() && !same_weights) {
    difference = fact(manifest.run, kSource) == facts_.at(kSource)
                     ? fmt::format("the pretrained weights in {} have changed since", facts_.at(kSource))
                     : fmt::format("it began from {}, and {} has other weights", fact(manifest.run, kSource),
                                   facts_.at(kSource));
  }
  return difference;
}

std::string RunIdentity::training_difference(const Manifest& manifest) const {
  for (const char* setting : kSampleOrder) {
    if (fact(manifest.run, setting) == facts_.at(setting)) continue;
    return fmt::format("was trained with {} {}, and this job's {} would repeat and skip samples", setting,
                       fact(manifest.run, setting), facts_.at(setting));
  }
  if (fact(manifest.run, kData) != facts_.at(kData)) {
    return "was trained on other data: the rows of train_file, the tokenizer, or a setting that shapes rows "
           "(such as max_seq_length, block_size or max_train_samples) has changed";
  }
  if (manifest.global_batch != run_.job.batch.global) {
    return fmt::format(
        "was trained with a global batch of {}, and this job's {} would repeat or skip samples",
        manifest.global_batch, run_.job.batch.global);
  }
  std::map<std::string, std::vector<std::string>> needed;
  for (const zero::Parameter& parameter : engine_parameters(run_)) {
    std::vector<std::string>& slots = needed[parameter.name] = moment_names(run_, parameter);
    slots.insert(slots.begin(), kMasterSlot);
  }
  // A frozen parameter has only its master, so it shows nothing unless all the others have no more.
  const auto has_moments = [](const checkpoint::TensorRecord& tensor) { return tensor.slots.size() > 1; };
  const bool any_moments = std::ranges::any_of(manifest.tensors, has_moments);
  for (const checkpoint::TensorRecord& tensor : manifest.tensors) {
    const auto slots = needed.find(tensor.parameter.name);
    if (slots == needed.end() || (any_moments && !has_moments(tensor))) continue;
    if (std::ranges::is_permutation(tensor.slots, slots->second)) continue;
    return fmt::format("holds the state of the optimizer {} ({}), and this job's {} keeps ({})",
                       fact(manifest.run, kOptimizer), fmt::join(tensor.slots, ", "), facts_.at(kOptimizer),
                       fmt::join(slots->second, ", "));
  }
  return "";
}

std::string RunIdentity::obstacle(const checkpoint::Reader& checkpoint) const {
  const std::string difference = model_difference(checkpoint);
  return difference.empty() ? training_difference(checkpoint.manifest())
                            : "is of another model: " + difference;
}

std::vector<std::string> RunIdentity::changes(const checkpoint::Reader& checkpoint,
                                              TrainingSettings::Length length) const {
  const RunFacts& facts = checkpoint.manifest().run;
  return TrainingSettings::are_in(facts) ? settings_.changes_from(facts, length)
                                         : rate_changes(checkpoint, run_.job);
}

bool RunIdentity::has_steps_after(const checkpoint::Reader& checkpoint) const {
  const Manifest& manifest = checkpoint.manifest();
  return manifest.step < run_.total_steps && !EarlyStopping(run_, manifest.values).has_stopped();
}

bool RunIdentity::was_trained_in_place_on_these_rows(const RunFacts& facts) const {
  return fact(facts, kWeights) == kInPlace && fact(facts, kData) == facts_.at(kData);
}

void RunIdentity::check_same_run(const checkpoint::Reader& checkpoint) const {
  const std::string difference = obstacle(checkpoint);
  if (difference.empty()) return;
  throw InputError(
      "{} {}. To continue that run, undo the change; to start a new one, use another output_dir or "
      "set overwrite_output_dir, with no resume_from_checkpoint",
      checkpoint.folder().string(), difference);
}

void RunIdentity::check_start(const checkpoint::Reader& checkpoint, const Notify& notify) const {
  const Manifest& manifest = checkpoint.manifest();
  if (manifest.moments_dropped) {
    throw InputError(
        "{} holds only weights, because of save_only_model, so it cannot be continued. Continue the run's "
        "newest checkpoint, or start a new run from what `shardrun export` makes of this one",
        checkpoint.folder().string());
  }
  check_same_run(checkpoint);
  std::vector<std::string> changed = changes(checkpoint, TrainingSettings::Length::kIgnored);
  if (manifest.step > run_.total_steps) {
    changed.push_back(fmt::format("the job now has {} steps", run_.total_steps));
  }
  const bool nothing_left = !has_steps_after(checkpoint);
  if (nothing_left && manifest.run.contains(kBestModel) &&
      fact(manifest.run, kBestModel) != facts_.at(kBestModel)) {
    changed.push_back(fmt::format("the model to export was {} and is now {}", fact(manifest.run, kBestModel),
                                  facts_.at(kBestModel)));
  }
  if (nothing_left && !changed.empty()) {
    throw InputError(
        "{} has been trained for {} steps with other settings, and no step is left to train with these: {}. "
        "Use another output_dir, or set overwrite_output_dir to start again; `shardrun export` gives that "
        "checkpoint's model",
        checkpoint.folder().string(), manifest.step, fmt::join(changed, "; "));
  }
  if (fact(manifest.run, kMicroBatch) != facts_.at(kMicroBatch)) {
    changed.push_back(fmt::format("{} was {} and is now {}", kMicroBatch, fact(manifest.run, kMicroBatch),
                                  facts_.at(kMicroBatch)));
  }
  if (changed.empty()) return;
  notify(fmt::format("{}, so the losses may not follow the earlier run's", fmt::join(changed, "; ")));
}

std::string RunIdentity::difference_from_export(const RunFacts& facts, const std::string& config_json) const {
  std::string difference = json::accept(config_json) ? config_difference(config_json) : "";
  if (!difference.empty()) return difference;
  if (fact(facts, kWeights) != facts_.at(kWeights)) return "it began from other weights";
  if (fact(facts, kData) != facts_.at(kData)) return "it was trained on other data";
  for (const char* setting : kSampleOrder) {
    if (fact(facts, setting) == facts_.at(setting)) continue;
    return fmt::format("{} was {} and is now {}", setting, fact(facts, setting), facts_.at(setting));
  }
  if (!TrainingSettings::are_in(facts)) return "its settings are not on record";
  return fmt::format("{}", fmt::join(settings_.changes_from(facts), "; "));
}

void RunIdentity::inherit(const Manifest& manifest) {
  for (const char* name : {kSource, kWeights}) facts_[name] = fact(manifest.run, name);
  facts_[kRunId] = run_id(manifest.run);
}

}  // namespace shardrun::worker
