#include "worker/train/stored_adapter.h"

#include <algorithm>
#include <array>
#include <set>
#include <string_view>

#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/checkpoint/export_plan.h"
#include "runtime/data/tokenizer/vocabulary_files.h"
#include "runtime/models/lora_modules.h"
#include "runtime/models/settings.h"

namespace shardrun::worker {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

/// The settings with which PEFT computes something other than plain LoRA.
constexpr std::array kVariants{"use_dora",          "use_qalora",          "use_bdlora",
                               "rank_pattern",      "alpha_pattern",       "lora_bias",
                               "layer_replication", "target_parameters",   "trainable_token_indices",
                               "arrow_config",      "ensure_weight_tying", "alora_invocation_tokens"};

/// These leave the base's weights as they are in its files.
bool keeps_base(const json& initialisation) {
  return !initialisation.is_string() || initialisation == "gaussian" || initialisation == "orthogonal" ||
         initialisation == "eva";
}

config::LoraConfig read_lora(const fs::path& file) {
  constexpr std::string_view kAdvice =
      "only plain LoRA can be loaded, so merge this adapter with PEFT's merge_and_unload and give the result";
  json fields{{"r", 8}, {"lora_alpha", 8}, {"lora_dropout", 0}, {"use_rslora", false}, {"bias", "none"}};
  fields.update(data::read_object(file));
  const models::Settings settings(fields, file.string());
  if (fields["peft_type"] != "LORA") settings.reject("peft_type", kAdvice);
  if (fields["bias"] != "none") settings.reject("bias", kAdvice);
  if (!keeps_base(fields["init_lora_weights"])) settings.reject("init_lora_weights", kAdvice);
  for (const char* key : kVariants) {
    if (!fields[key].empty() && fields[key] != false) settings.reject(key, kAdvice);
  }
  config::LoraConfig lora{.rank = settings.size("r"),
                          .alpha = settings.positive("lora_alpha"),
                          .dropout = settings.probability("lora_dropout"),
                          .rank_stabilized = settings.flag("use_rslora")};
  for (const json& name : fields["modules_to_save"]) {
    if (!name.is_string()) settings.reject("modules_to_save", "use a list of names");
    lora.modules_to_save.push_back(name);
  }
  return lora;
}

std::shared_ptr<const checkpoint::TensorFile> open_weights(const fs::path& folder) {
  if (const fs::path file = folder / checkpoint::kAdapterWeightsFile; fs::exists(file))
    return std::make_shared<checkpoint::SafetensorsReader>(file);
  if (const fs::path file = folder / checkpoint::kAdapterTorchFile; fs::exists(file))
    return std::make_shared<checkpoint::TorchReader>(file);
  throw InputError("{} has an adapter's configuration, but no {}", folder.string(),
                   checkpoint::kAdapterWeightsFile);
}

std::string parameter_name(std::string name) {
  constexpr std::string_view kWrapped = ".base_layer";
  if (name.starts_with(kPeftPrefix)) name.erase(0, std::string_view(kPeftPrefix).size());
  if (const std::size_t at = name.find(kWrapped); at != std::string::npos) name.erase(at, kWrapped.size());
  return name;
}

}  // namespace

config::ModelConfig base_of_adapter(config::ModelConfig model, const fs::path& folder) {
  const fs::path file = folder / checkpoint::kAdapterConfigFile;
  const models::Settings settings(data::read_object(file), file.string());
  const std::string key = "base_model_name_or_path";
  if (!settings.has(key) || settings.text(key).empty()) settings.reject(key, "name the adapter's base there");
  const fs::path base = settings.text(key);
  if (base.is_absolute() && !fs::is_directory(base))
    settings.reject(key, "there is no such folder, so put the base model's folder or hub id there");
  model.name_or_path = fs::is_directory(base) ? fs::absolute(base).lexically_normal() : base;
  model.revision = settings.has("revision") ? settings.text("revision") : "main";
  return model;
}

StoredAdapter::StoredAdapter(const fs::path& folder)
    : lora_(read_lora(folder / checkpoint::kAdapterConfigFile)) {
  file_ = open_weights(folder);
  // The tensors show the targets, whichever of PEFT's patterns and exclusions chose them.
  std::set<std::string> targets;
  for (const auto& [stored, tensor] : file_->tensors()) {
    const std::string name = parameter_name(stored);
    names_[name] = stored;
    if (const auto module = models::adapted_module(name)) targets.insert(*module);
  }
  if (targets.empty()) throw InputError("{} holds no LoRA matrices", file_->path().string());
  lora_.target_modules.assign(targets.begin(), targets.end());
}

config::LoraConfig StoredAdapter::settings_for(const config::Job& job) const {
  config::LoraConfig lora = lora_;
  if (!job.model.lora) return lora;
  const config::LoraConfig& asked = *job.model.lora;
  const auto is_given = [&](std::string_view key) {
    const auto found = std::ranges::find(job.settings, key, &config::Setting::key);
    return found != job.settings.end() && found->origin != config::Origin::kDefault;
  };
  const auto agree = [&](std::string_view key, bool same) {
    if (same || !is_given(key)) return;
    throw InputError(
        "{} differs from the adapter in {}, which this job continues. Remove the key, or for a new adapter "
        "give a whole model, such as this one merged into its base",
        key, file_->path().parent_path().string());
  };
  const auto is_asked_for = [&](const std::string& module) {
    return std::ranges::any_of(asked.target_modules, std::bind_front(models::ends_in, module));
  };
  const auto is_adapted = [&](const std::string& ending) {
    return std::ranges::any_of(lora.target_modules,
                               [&](const std::string& module) { return models::ends_in(module, ending); });
  };
  const auto is_saved = [&](const std::string& module) {
    return models::is_within(module, lora.modules_to_save);
  };
  agree("lora_r", asked.rank == lora.rank);
  agree("lora_alpha", asked.alpha == lora.alpha);
  agree("use_rslora", asked.rank_stabilized == lora.rank_stabilized);
  agree("lora_target_modules", asked.target_modules.empty() || models::has_target_pattern(asked) ||
                                   (std::ranges::all_of(lora.target_modules, is_asked_for) &&
                                    std::ranges::all_of(asked.target_modules, is_adapted)));
  agree("lora_modules_to_save", std::ranges::all_of(asked.modules_to_save, is_saved));
  if (is_given("lora_dropout")) lora.dropout = asked.dropout;
  return lora;
}

}  // namespace shardrun::worker
