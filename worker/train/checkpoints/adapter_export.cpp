#include "worker/train/checkpoints/adapter_export.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "runtime/checkpoint/export_plan.h"
#include "runtime/data/tokenizer/family.h"
#include "runtime/models/lora_modules.h"
#include "worker/train/stored_adapter.h"

namespace shardrun::worker {
namespace {

using config::Task;
using nlohmann::json;
using NameSet = std::set<std::string>;

/// A parameter or a buffer of the model.
struct ModelTensor {
  ParameterShape stored;
  /// Its own name, and then those that are tied to it.
  std::vector<std::string> names;
  /// Null for a buffer.
  const models::Parameter* parameter = nullptr;
};

std::vector<ModelTensor> tensors_of(const Workload& run) {
  std::map<std::string, const models::Parameter*> parameters;
  for (const models::Parameter& parameter : run.model->parameters()) parameters[parameter.name] = &parameter;
  std::vector<ModelTensor> tensors;
  for (const ParameterShape& shape : run.shapes()) {
    ModelTensor tensor{shape, {shape.name}, parameters[shape.name]};
    if (tensor.parameter != nullptr)
      std::ranges::copy(tensor.parameter->origin.tied_names, std::back_inserter(tensor.names));
    tensors.push_back(std::move(tensor));
  }
  return tensors;
}

NameSet adapted_set(const Workload& run) {
  const std::vector<std::string> modules = adapted_modules(run);
  return {modules.begin(), modules.end()};
}

/// The tensors of adapter_model.safetensors by their names there, each with its source in the model.
std::map<std::string, ParameterShape> adapter_tensors(const Workload& run) {
  const std::vector<std::string> saved = saved_modules(run);
  const NameSet adapted = adapted_set(run);
  std::map<std::string, ParameterShape> tensors;
  for (const ModelTensor& tensor : tensors_of(run)) {
    // A stored adapter may hold frozen weights that replace the base's, such as resized embeddings.
    const bool is_own = models::adapted_module(tensor.stored.name) ||
                        run.adapter->given.contains(tensor.stored.name) ||
                        (tensor.parameter != nullptr && tensor.parameter->tensor.requires_grad());
    for (std::string name : tensor.names) {
      const std::string module = models::parent_of(name);
      if (!is_own && !models::is_within(module, saved)) continue;
      if (adapted.contains(module) && !models::adapted_module(name))
        name.insert(module.size(), ".base_layer");
      tensors[kPeftPrefix + name] = tensor.stored;
    }
  }
  return tensors;
}

/// Each adapted module by the last part of its name, as servers expect, unless that would match others too.
NameSet target_names(const Workload& run) {
  const std::vector<std::string> saved = saved_modules(run);
  const NameSet adapted = adapted_set(run);
  const auto ending = [](const std::string& module) { return module.substr(module.rfind('.') + 1); };
  NameSet ambiguous;
  for (const ModelTensor& tensor : tensors_of(run)) {
    if (models::adapted_module(tensor.stored.name)) continue;
    for (const std::string& name : tensor.names) {
      for (std::string module = models::parent_of(name); !module.empty();
           module = models::parent_of(module)) {
        if (!adapted.contains(module) && !models::is_within(module, saved)) ambiguous.insert(ending(module));
      }
    }
  }
  NameSet names;
  for (const std::string& module : adapted) {
    // A position in a list would also match modules that have no parameters.
    const bool is_number = ending(module).find_first_not_of("0123456789") == std::string::npos;
    names.insert(is_number || ambiguous.contains(ending(module)) ? module : ending(module));
  }
  return names;
}

/// Empty unless PEFT has adapted parameters, such as fused experts.
json adapted_parameters(const Workload& run, const char* part) {
  return run.hosted ? run.hosted_model()->adapted_parameters().at(part) : json::object();
}

json task_type(Task task) {
  if (task == Task::kMaskedLm) return nullptr;
  if (task == Task::kCausalLm) return "CAUSAL_LM";
  if (task == Task::kSeq2Seq) return "SEQ_2_SEQ_LM";
  return task == Task::kTokenClassification ? "TOKEN_CLS" : "SEQ_CLS";
}

json adapter_config(const Workload& run, const json& model_config) {
  const config::ModelConfig& model = run.job.model;
  const config::LoraConfig& lora = *model.lora;
  const std::vector<std::string> saved = saved_modules(run);
  const NameSet adapted = adapted_set(run);
  const bool transposed = std::ranges::any_of(run.model->parameters(), [&](const models::Parameter& one) {
    return one.origin.transposed && adapted.contains(models::parent_of(one.name));
  });
  json config{{"peft_type", "LORA"},
              {"task_type", task_type(run.data.task)},
              {"base_model_name_or_path", model.name_or_path},
              {"revision", model.revision == "main" ? json() : json(model.revision)},
              {"inference_mode", true},
              {"r", lora.rank},
              {"lora_alpha",
               lora.alpha == std::floor(lora.alpha) ? json(std::llround(lora.alpha)) : json(lora.alpha)},
              {"lora_dropout", lora.dropout},
              {"use_rslora", lora.rank_stabilized},
              {"bias", "none"},
              {"fan_in_fan_out", transposed},
              {"target_modules", target_names(run)},
              {"modules_to_save", saved.empty() ? json() : json(saved)}};
  config.update(adapted_parameters(run, "config"));
  // PEFT has no type for the task, so AutoPeftModel needs the class.
  if (run.data.task == Task::kMaskedLm) {
    config["auto_mapping"] = {{"base_model_class", model_config.at("architectures").at(0)},
                              {"parent_library", "transformers"}};
  }
  return config;
}

void name_tokenizer_class(const json& model_config, checkpoint::Attachments& attachments) {
  const auto file = attachments.find("tokenizer_config.json");
  const bool has_tokenizer = std::ranges::any_of(attachments, [](const auto& entry) {
    return entry.first == "tokenizer.json" || entry.first.starts_with("vocab.") ||
           entry.first.ends_with(".model");
  });
  json settings = file == attachments.end() ? json::object() : json::parse(file->second, nullptr, false);
  if (!has_tokenizer || !settings.is_object()) return;
  const data::Family family = data::choose_family(settings, model_config);
  if (family == data::choose_family(settings, json::object())) return;
  settings["tokenizer_class"] =
      family == data::Family::kOther ? data::named_class(settings, model_config) : data::class_name(family);
  attachments["tokenizer_config.json"] = settings.dump(2) + "\n";
}

json plan_entry(const std::string& name, const ParameterShape& source) {
  return {{"name", name}, {"source", source.name}, {"shape", source.shape}};
}

/// The whole model with the adapter folded in. Tied weights part if it has changed only one of them.
json merged_model(const Workload& run, const std::map<std::string, std::int64_t>& checksums) {
  const NameSet adapted = adapted_set(run);
  const auto is_adapted = [&](const std::string& name) {
    return name.ends_with(".weight") && adapted.contains(models::parent_of(name));
  };
  std::vector<ModelTensor> tensors = tensors_of(run);
  NameSet names;
  for (const ModelTensor& tensor : tensors) names.insert(tensor.stored.name);
  std::erase_if(tensors,
                [](const ModelTensor& one) { return models::adapted_module(one.stored.name).has_value(); });
  const bool unties = std::ranges::any_of(tensors, [&](const ModelTensor& tensor) {
    return (tensor.names.size() > 1 && std::ranges::any_of(tensor.names, is_adapted)) ||
           (tensor.parameter != nullptr && names.contains(tensor.parameter->origin.fallback_name));
  });

  const json edits = adapted_parameters(run, "edits");
  json model{{"tensors", json::array()}};
  // T5 and its relatives scale their logits by this field. Tensors that differ load untied without it.
  if (unties && run.data.task != Task::kSeq2Seq) model["config"] = {{"tie_word_embeddings", false}};
  for (const ModelTensor& tensor : tensors) {
    for (const std::string& name : std::span(tensor.names).first(unties ? tensor.names.size() : 1)) {
      json& entry = model["tensors"].emplace_back(plan_entry(name, tensor.stored));
      if (stays_in_base(run, tensor.stored.name)) {
        entry["base"] = json::array({json(run.adapter->in_base.at(tensor.stored.name))});
        entry["checksum"] = checksums.at(tensor.stored.name);
      }
      if (tensor.parameter == nullptr) entry["integer"] = true;
      if (edits.contains(name)) entry["edits"] = edits[name];
      if (edits.contains(name) || !is_adapted(name)) continue;
      const std::string module = models::parent_of(name);
      const bool embeds = names.contains(module + models::kEmbeddingFactors.a);
      const models::FactorNames factors = embeds ? models::kEmbeddingFactors : models::kLinearFactors;
      const json edit{
          {"kind", "lora"},
          {"tensors", json::array({module + factors.a, module + factors.b})},
          {"scale", models::scale_of(*run.job.model.lora)},
          {"transposed", embeds || (tensor.parameter != nullptr && tensor.parameter->origin.transposed)}};
      entry["edits"] = json::array({edit});
    }
  }
  return model;
}

}  // namespace

void add_adapter_attachments(const Workload& run, checkpoint::Attachments& attachments) {
  const json model_config = json::parse(attachments.at(checkpoint::kConfigFile));
  attachments[checkpoint::kAdapterConfigFile] = adapter_config(run, model_config).dump(2) + "\n";
  name_tokenizer_class(model_config, attachments);
}

std::string adapter_export_plan(const Workload& run, const std::map<std::string, std::int64_t>& checksums) {
  json adapter{{"name", "default"},
               {"active", true},
               {"config", checkpoint::kAdapterConfigFile},
               {"keeps_config", true},
               {"tensors", json::array()}};
  for (const auto& [name, source] : adapter_tensors(run))
    adapter["tensors"].push_back(plan_entry(name, source));
  const config::ModelConfig& model = run.job.model;
  const auto commit = run.commits.find(commit_key(model.name_or_path, model));
  const json base{{"name", model.name_or_path},
                  {"revision", commit == run.commits.end() ? model.revision : commit->second},
                  {"folder", run.weights_folder.string()}};
  return json{{"version", checkpoint::kPlanVersion},
              {"base", base},
              {"adapters", json::array({adapter})},
              {"model", merged_model(run, checksums)}}
      .dump();
}

std::vector<ParameterShape> tensors_outside_adapter(const Workload& run) {
  NameSet inside;
  for (const auto& [name, source] : adapter_tensors(run)) inside.insert(source.name);
  std::vector<ParameterShape> shapes = saved_shapes(run);
  std::erase_if(shapes, [&](const ParameterShape& one) { return inside.contains(one.name); });
  return shapes;
}

void export_only_adapter(const Workload& run, checkpoint::ModelExport& model) {
  model.parameters.clear();
  for (const auto& [name, source] : adapter_tensors(run)) model.parameters.push_back({name, source.shape});
  model.weights_file = checkpoint::kAdapterWeightsFile;
  checkpoint::set_config_aside(model.attachments);
}

void export_only_adapter(const Workload& run, std::vector<StateRange>& owned, StateReader& read) {
  std::map<std::string, StateRange> masters;
  for (const StateRange& range : std::exchange(owned, {})) {
    if (range.slot == kMasterSlot) masters[range.parameter] = range;
  }
  std::map<std::string, ParameterShape> tensors = adapter_tensors(run);
  for (const auto& [name, source] : tensors) {
    if (const auto own = masters.find(source.name); own != masters.end())
      owned.push_back({name, kMasterSlot, own->second.begin, own->second.numel});
  }
  read = [tensors = std::move(tensors), whole = std::move(read)](const StateRange& range,
                                                                 std::span<float> out) {
    whole({tensors.at(range.parameter).name, range.slot, range.begin, range.numel}, out);
  };
}

std::string describe_adapter(const Workload& run) {
  if (!run.adapter) return "";
  const config::LoraConfig& lora = *run.job.model.lora;
  const NameSet targets = target_names(run);
  const std::vector<std::string> listed = saved_modules(run);
  const NameSet saved(listed.begin(), listed.end());
  return fmt::format("lora_r {}, lora_alpha {}{}, on {}{}{}", lora.rank, lora.alpha,
                     lora.rank_stabilized ? ", use_rslora" : "", fmt::join(targets, " "),
                     saved.empty() ? "" : ", saving ", fmt::join(saved, " "));
}

}  // namespace shardrun::worker
