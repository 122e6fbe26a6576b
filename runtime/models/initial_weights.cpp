// Matches a model's parameters with the tensors in a Hugging Face folder.

#include <algorithm>
#include <future>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include <fmt/ranges.h>

#include "runtime/base/error.h"
#include "runtime/base/text.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/safetensors.h"
#include "runtime/models/lora_modules.h"
#include "runtime/models/pretrained.h"

namespace shardrun::models {
namespace {

using checkpoint::ModelWeights;
using Names = std::vector<std::string>;

struct Source {
  ParameterShape parameter;
  Origin origin;
  /// The tensor in the files; empty for a parameter that starts afresh.
  std::string stored_name;
  /// Each row past those of that tensor. It is worked out when it is first needed.
  std::shared_future<std::vector<float>> added_row;
};

/// transformers' resize_token_embeddings draws new rows around this, with a billionth of the old ones'
/// covariance.
std::vector<float> mean_row(const ModelWeights& weights, const std::string& name) {
  constexpr std::int64_t kRowsPerRead = 256;
  const checkpoint::TensorInfo& tensor = weights.tensors().at(name);
  const std::int64_t rows = tensor.shape[0];
  const std::int64_t width = tensor.numel / rows;
  std::vector<double> sums(width);
  std::vector<float> values;
  for (std::int64_t row = 0; row < rows; row += kRowsPerRead) {
    values.resize(std::min(kRowsPerRead, rows - row) * width);
    weights.read(name, row * width, values);
    for (std::int64_t i = 0; i < std::ssize(values); ++i) sums[i % width] += values[i];
  }
  values.clear();
  for (const double sum : sums) values.push_back(static_cast<float>(sum / static_cast<double>(rows)));
  return values;
}

void read_stored(const ModelWeights& weights, const Source& source, std::int64_t begin,
                 std::span<float> out) {
  const std::int64_t left = weights.tensors().at(source.stored_name).numel - begin;
  const std::int64_t stored = std::clamp<std::int64_t>(left, 0, std::ssize(out));
  if (stored > 0) weights.read(source.stored_name, begin, out.first(stored));
  if (stored == std::ssize(out)) return;
  const std::vector<float>& row = source.added_row.get();
  for (std::int64_t i = stored; i < std::ssize(out); ++i) out[i] = row[(begin + i) % row.size()];
}

void refuse_unreadable_weights(const std::filesystem::path& folder) {
  if (checkpoint::is_checkpoint(folder)) {
    throw InputError(
        "model_name_or_path is {0}, a sharded checkpoint. To continue its run, keep that run's model and "
        "give this as resume_from_checkpoint; to take only its weights, run `shardrun export {0} FOLDER` and "
        "give that folder",
        folder.string());
  }
  static const std::set<std::string> extensions = {".bin",     ".ckpt",   ".gguf",       ".h5", ".index",
                                                   ".msgpack", ".npz",    ".onnx",       ".ot", ".pt",
                                                   ".pth",     ".tflite", ".safetensors"};
  std::error_code error;
  Names found;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    const bool weights = extensions.contains(entry.path().extension()) || name.ends_with(".index.json");
    if (weights && name != "training_args.bin") found.push_back(name);
  }
  if (error) throw InputError("cannot list the model's folder {}: {}", folder.string(), error.message());
  if (found.empty()) return;
  std::ranges::sort(found);
  throw InputError(
      "{} has {}, but only {} or pytorch_model.bin can be read, whole or in shards under an index; convert "
      "the weights with transformers' from_pretrained and save_pretrained, or remove them to train from "
      "scratch",
      folder.string(), some_of(found), checkpoint::kWeightsFile);
}

/// huggingface_hub keeps unfinished downloads below the folder, or among the blobs of its cache. Other tools
/// keep them in the folder itself.
void refuse_unfinished_download(const std::filesystem::path& folder) {
  static const std::set<std::string> extensions = {".incomplete", ".part",  ".crdownload",
                                                   ".download",   ".aria2", ".gstmp"};
  std::vector places{folder, folder / ".cache/huggingface/download"};
  if (folder.parent_path().filename() == "snapshots")
    places.push_back(folder.parent_path().parent_path() / "blobs");
  for (const std::filesystem::path& place : places) {
    std::error_code absent;
    for (const auto& entry : std::filesystem::directory_iterator(place, absent)) {
      if (!extensions.contains(entry.path().extension())) continue;
      throw InputError(
          "{} has no weights, and {} is an unfinished download; download the model again, or remove that "
          "file to train from scratch",
          folder.string(), entry.path().string());
    }
  }
}

/// Constants that older versions of transformers saved along with the weights.
bool is_buffer(const std::string& name) {
  return name.ends_with(".position_ids") || name.ends_with(".token_type_ids") ||
         name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with("rotary_emb.inv_freq");
}

class Matcher {
 public:
  Matcher(const ModelWeights& weights, std::string base_prefix, const WeightOptions& options)
      : weights_(weights), base_prefix_(std::move(base_prefix)), options_(options) {
    for (const auto& [name, tensor] : weights.tensors()) {
      stored_names_.emplace(plain_name(name), name);
      if (!is_buffer(name)) unused_.insert(name);
    }
  }

  /// The name of the tensor to read, or nothing.
  std::string match(const ParameterShape& parameter, const Origin& origin) {
    const Names found = candidates(parameter, origin);
    for (const std::string& name : found) unused_.erase(name);
    if (adapted_module(parameter.name) || options_.given.contains(parameter.name)) return "";
    body_ += origin.in_body ? 1 : 0;
    if (found.empty()) {
      (origin.in_body ? missing_body_ : missing_head_).push_back(parameter.name);
      return "";
    }
    if (!fits(parameter, found.front())) return "";
    for (const std::string& name : std::span(found).subspan(1)) check_tied(found.front(), name);
    matched_body_ += origin.in_body ? 1 : 0;
    return found.front();
  }

  void report(const Notify& notify) const {
    const Names unused(unused_.begin(), unused_.end());
    if (2 * matched_body_ < body_) {
      std::string detail = missing_body_.empty() ? "" : "; they lack " + some_of(missing_body_);
      if (!reshaped_.empty()) detail += "; they have other shapes for " + some_of(reshaped_);
      if (!unused.empty()) detail += "; they also hold " + some_of(unused);
      throw InputError(
          "the weights in {} match only {} of the {} tensors of the model's body{}. Use the config.json that "
          "belongs to them, or a folder without weights to train from scratch",
          options_.folder.string(), matched_body_, body_, detail);
    }
    for (const Names* fresh : {&missing_body_, &reshaped_, &missing_head_}) {
      if (options_.trains || fresh->empty()) continue;
      throw InputError(
          "the job does not train, and the weights in {} lack {}, so its results would be random; set "
          "do_train, or name a model that was trained for this task",
          options_.folder.string(), some_of(*fresh));
    }
    if (!missing_body_.empty()) {
      notify("Missing from the pretrained body, and so starting from scratch: " + some_of(missing_body_));
    }
    if (!reshaped_.empty()) notify("Of another shape, and so starting from scratch: " + some_of(reshaped_));
    if (!missing_head_.empty()) notify("New head, starting from scratch: " + some_of(missing_head_));
    if (!unused.empty()) notify("Pretrained tensors not used: " + some_of(unused));
  }

 private:
  /// Without the base model's prefix, and with today's names for a norm's parameters.
  std::string plain_name(std::string name) const {
    if (name.starts_with(base_prefix_)) name.erase(0, base_prefix_.size());
    if (name.ends_with("LayerNorm.gamma")) name.replace(name.rfind('.'), std::string::npos, ".weight");
    if (name.ends_with("LayerNorm.beta")) name.replace(name.rfind('.'), std::string::npos, ".bias");
    return name;
  }

  Names candidates(const ParameterShape& parameter, const Origin& origin) const {
    Names found;
    const auto look_for = [&](const std::string& name) {
      if (weights_.tensors().contains(name)) {
        found.push_back(name);
      } else if (const auto stored = stored_names_.find(plain_name(name)); stored != stored_names_.end()) {
        found.push_back(stored->second);
      }
    };
    look_for(parameter.name);
    std::ranges::for_each(origin.tied_names, look_for);
    if (found.empty() && !origin.fallback_name.empty()) look_for(origin.fallback_name);
    return found;
  }

  bool fits(const ParameterShape& parameter, const std::string& name) {
    const checkpoint::TensorInfo& tensor = weights_.tensors().at(name);
    if (!tensor.readable()) {
      throw InputError("{} in {} has type {}; use weights of a floating-point type, not quantised ones", name,
                       options_.folder.string(), tensor.dtype);
    }
    std::vector<std::int64_t> grown = tensor.shape;
    if (!grown.empty() && grown[0] == options_.stored_words) grown[0] = options_.words;
    if (tensor.shape == parameter.shape || grown == parameter.shape) return true;
    if (!options_.ignore_mismatched_sizes) {
      throw InputError(
          "{} has shape {} in {}, but the model needs {}; correct config.json or the labels, or set "
          "ignore_mismatched_sizes to start that tensor from scratch",
          name, tensor.shape, options_.folder.string(), parameter.shape);
    }
    reshaped_.push_back(fmt::format("{} ({} to {})", parameter.name, tensor.shape, parameter.shape));
    return false;
  }

  /// Compares only a sample, since tensors that were trained separately differ nearly everywhere.
  void check_tied(const std::string& name, const std::string& other) const {
    const auto sample = [&](const std::string& tensor) {
      const std::int64_t numel = weights_.tensors().at(tensor).numel;
      std::vector<float> values(std::min<std::int64_t>(numel, 4096));
      weights_.read(tensor, (numel - std::ssize(values)) / 2, values);
      return values;
    };
    if (sample(name) == sample(other)) return;
    throw InputError(
        "{} and {} differ in {}, but config.json ties them; set config_overrides to "
        "\"tie_word_embeddings=false\"",
        name, other, options_.folder.string());
  }

  const ModelWeights& weights_;
  std::string base_prefix_;
  const WeightOptions& options_;
  /// By plain name.
  std::map<std::string, std::string> stored_names_;
  std::set<std::string> unused_;
  Names missing_body_;
  Names missing_head_;
  Names reshaped_;
  std::int64_t body_ = 0;
  std::int64_t matched_body_ = 0;
};

}  // namespace

StoredNames stored_names(const Model& model, const WeightOptions& options) {
  const ModelWeights weights(options.folder);
  Matcher matcher(weights, model.base_prefix(), options);
  StoredNames names;
  for (const Parameter& parameter : model.parameters()) {
    const ParameterShape wanted{parameter.name, parameter.tensor.sizes().vec()};
    const std::string name = matcher.match(wanted, parameter.origin);
    if (!name.empty() && weights.tensors().at(name).shape == wanted.shape) names[parameter.name] = {name};
  }
  return names;
}

StateReader initial_weights(const Model& model, const WeightOptions& options, const Notify& notify) {
  std::shared_ptr<const ModelWeights> weights;
  std::optional<Matcher> matcher;
  if (ModelWeights::exist(options.folder)) {
    weights = std::make_shared<const ModelWeights>(options.folder);
    matcher.emplace(*weights, model.base_prefix(), options);
  } else {
    refuse_unreadable_weights(options.folder);
    refuse_unfinished_download(options.folder);
    if (!options.trains) {
      throw InputError(
          "the job does not train, and {} has no weights, so its results would be random; set do_train, or "
          "name a trained model",
          options.folder.string());
    }
    notify(fmt::format("{} has no weights: training from scratch", options.folder.string()));
  }

  auto sources = std::make_shared<std::map<std::string, Source>>();
  for (const Parameter& parameter : model.parameters()) {
    Source source = {{parameter.name, parameter.tensor.sizes().vec()}, parameter.origin};
    if (matcher) source.stored_name = matcher->match(source.parameter, source.origin);
    source.added_row = std::async(
        std::launch::deferred, [weights, name = source.stored_name, zeros = source.origin.grows_with_zeros] {
          return zeros ? std::vector<float>(1) : mean_row(*weights, name);
        });
    sources->emplace(parameter.name, std::move(source));
  }
  if (matcher) matcher->report(notify);

  return [weights, sources, seed = options.seed](const StateRange& range, std::span<float> out) {
    const auto found = sources->find(range.parameter);
    if (found == sources->end() || range.slot != kMasterSlot || range.begin < 0 ||
        range.begin + std::ssize(out) > found->second.parameter.numel()) {
      throw Error("the initial weights have no {} elements from {} of the {} of {}", out.size(), range.begin,
                  range.slot, range.parameter);
    }
    const Source& source = found->second;
    if (source.stored_name.empty()) {
      fill_fresh(source.parameter, source.origin, seed, range.begin, out);
    } else {
      read_stored(*weights, source, range.begin, out);
    }
  };
}

}  // namespace shardrun::models
