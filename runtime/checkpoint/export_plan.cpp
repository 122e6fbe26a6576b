#include "runtime/checkpoint/export_plan.h"

#include <algorithm>
#include <map>
#include <memory>
#include <utility>

#include <nlohmann/json.hpp>

namespace shardrun::checkpoint {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kPythonStateFile = "python_state.pt";
constexpr const char* kOtherWeightsFolder = "other_weights";

/// For a checkpoint without a plan, whose tensors are the model's own.
json plan_by_names(const Manifest& manifest) {
  json tensors = json::array();
  for (const TensorRecord& record : manifest.tensors) {
    tensors.push_back({{"name", unwrapped_name(record.parameter.name)},
                       {"source", record.parameter.name},
                       {"shape", record.parameter.shape}});
  }
  return {{"version", kPlanVersion}, {"model", {{"tensors", std::move(tensors)}}}};
}

void check_needs_no_plan(const Manifest& manifest, const Attachments& attachments) {
  for (const TensorRecord& record : manifest.tensors) {
    const std::string name = unwrapped_name(record.parameter.name);
    const bool is_wrapped = name.find("base_model.model.") != std::string::npos;
    const bool is_adapted = name.find(".base_layer.") != std::string::npos;
    const bool is_prompt = name.starts_with("prompt_encoder.") && name.ends_with(".embedding.weight");
    // Other models may use one of these words, but they would not claim to be transformers models too.
    if (attachments.contains(kConfigFile) ? is_wrapped || is_adapted || is_prompt
                                          : is_wrapped && is_adapted) {
      throw InputError(
          "it is of a PEFT model (it has {}), but an earlier shardrun saved it without the adapter's "
          "configuration. Build the model as for training, call load_checkpoint and save_checkpoint, and "
          "export the new checkpoint",
          name);
    }
  }
  if (manifest.values.contains(kWithoutFrozenValue)) {
    throw InputError(
        "it was saved with exclude_frozen_parameters, and has no adapter, so it is only a part of a model. "
        "Load it into the model, and save again without exclude_frozen_parameters");
  }
}

fs::path find_base_model(const json& base, const ExportRequest& request) {
  if (!request.base_model.empty()) return request.find_model(request.base_model, "main");
  // The name may be relative to the folder in which the program ran.
  std::error_code ignored;
  if (const fs::path folder = base.value("folder", ""); fs::is_directory(folder, ignored)) return folder;
  std::string problem = "the adapter names none";
  try {
    if (base.contains("name")) return request.find_model(base.at("name"), base.value("revision", "main"));
  } catch (const InputError& error) {
    problem = error.what();
  }
  throw InputError(
      "it was saved without the frozen parameters, so a merge needs the base model, but {}. Name it with "
      "--base_model_name_or_path",
      problem);
}

class Planner {
 public:
  Planner(const SavedState& saved, json plan, ModelExport common, const ExportRequest& request)
      : plan_(std::move(plan)),
        common_(std::move(common)),
        tensors_(std::make_shared<PlannedTensors>(
            saved, std::bind_front(find_base_model, plan_.value("base", json::object()), request))) {
    for (const json& adapter : plan_.value("adapters", json::array())) {
      const std::string file = adapter.at("config");
      adapter_configs_.insert(common_.attachments.extract(file));
    }
  }

  bool has_adapters() const { return plan_.contains("adapters"); }

  std::vector<ExportPart> model() const {
    const json& model = plan_.at("model");
    std::vector<ExportPart> parts{part_of(entries_of(model))};
    parts[0].model.attachments = common_.attachments;
    if (model.contains("config")) {
      std::string& text = parts[0].model.attachments.at(kConfigFile);
      json config = json::parse(text);
      config.update(model.at("config"));
      text = config.dump(2) + "\n";
    }
    if (has_adapters()) parts[0].description = "the merged model";
    add_others(model, parts);
    return parts;
  }

  /// The layout is PEFT's, with the adapter "default" on top. Without one, the active adapter is there too.
  std::vector<ExportPart> adapters(const Notify& notify) const {
    std::vector<ExportPart> parts;
    for (const json& adapter : plan_.at("adapters")) {
      try {
        parts.push_back(adapter_part(adapter));
      } catch (const InputError& error) {
        if (adapter.at("active")) throw;
        notify(fmt::format("the inactive adapter {} is left out: {}", adapter.at("name").get<std::string>(),
                           error.what()));
      }
    }
    if (parts.empty()) throw InputError("none of its adapters can be exported");
    if (const auto top = std::ranges::find(parts, "default", &ExportPart::subfolder); top != parts.end()) {
      std::rotate(parts.begin(), top, top + 1);
    } else {
      parts.insert(parts.begin(), ExportPart(parts[0]));
    }
    parts[0].subfolder.clear();
    add_others(plan_.at("adapters").at(0), parts);
    return parts;
  }

 private:
  static const json& entries_of(const json& output) {
    if (output.contains("refusal")) throw InputError("{}", output.at("refusal").get<std::string>());
    return output.at("tensors");
  }

  ExportPart part_of(const json& entries) const {
    ExportPart part;
    part.model.type = common_.type;
    std::map<std::string, json> by_name;
    for (const json& entry : entries) {
      if (entry.value("if_trained", false) && !tensors_->was_trained(entry)) continue;
      const ParameterShape& tensor = part.model.parameters.emplace_back(tensors_->check(entry));
      if (entry.value("integer", false)) part.model.in_fp32.insert(tensor.name);
      part.ranges.push_back({tensor.name, kMasterSlot, 0, tensor.numel()});
      by_name[tensor.name] = entry;
    }
    // Only the tensor that is being written has its adapter's factors in memory.
    part.read = [tensors = tensors_, by_name = std::move(by_name), name = std::string(),
                 tensor = LazyTensor()](const StateRange& range, std::span<float> out) mutable {
      if (std::exchange(name, range.parameter) != range.parameter) tensor = tensors->open(by_name.at(name));
      tensor.read(range.begin, out);
    };
    return part;
  }

  ExportPart adapter_part(const json& adapter) const {
    const std::string name = adapter.at("name");
    if (name.empty() || name.starts_with('.') || name.find('/') != std::string::npos ||
        name == kOtherWeightsFolder) {
      throw InputError("'{}' cannot be the name of an adapter's folder", name);
    }
    ExportPart part = part_of(entries_of(adapter));
    const auto config = adapter_configs_.find(adapter.at("config"));
    if (config == adapter_configs_.end()) throw InputError("the adapter {} has no configuration", name);
    part.subfolder = name;
    part.description = "the adapter " + name;
    part.model.weights_file = kAdapterWeightsFile;
    part.model.attachments = common_.attachments;
    if (adapter.value("keeps_config", false)) {
      set_config_aside(part.model.attachments);
    } else {
      // With these, loaders would look for a whole model in the folder.
      part.model.attachments.erase(kConfigFile);
      part.model.attachments.erase("generation_config.json");
    }
    part.model.attachments[kAdapterConfigFile] = config->second;
    return part;
  }

  void add_others(const json& output, std::vector<ExportPart>& parts) const {
    ExportPart others = part_of(output.value("others", json::array()));
    if (others.ranges.empty()) return;
    others.subfolder = kOtherWeightsFolder;
    others.description = "the weights that were trained outside the model";
    parts.push_back(std::move(others));
  }

  json plan_;
  ModelExport common_;
  Attachments adapter_configs_;
  std::shared_ptr<PlannedTensors> tensors_;
};

}  // namespace

void set_config_aside(Attachments& attachments) {
  if (const auto config = attachments.extract(kConfigFile))
    attachments[kAdapterBaseConfigFile] = config.mapped();
}

std::vector<ExportPart> plan_export(SavedState saved, const ExportRequest& request,
                                    const Notify& notify) try {
  ModelExport common{.type = request.type, .attachments = std::exchange(saved.attachments, {})};
  const auto file = common.attachments.extract(kPlanFile);
  common.attachments.erase(kPythonStateFile);
  common.attachments.erase(kComputedTensorsFile);
  if (file.empty()) check_needs_no_plan(saved.manifest, common.attachments);
  json plan = file.empty() ? plan_by_names(saved.manifest) : json::parse(file.mapped());
  if (plan.at("version") != kPlanVersion) throw InputError("its {} is of a later shardrun", kPlanFile);
  if (plan.contains("refusal")) throw InputError("{}", plan.at("refusal").get<std::string>());

  const Planner planner(saved, std::move(plan), std::move(common), request);
  if (request.merge && !planner.has_adapters()) throw InputError("it has no adapter; remove --merge");
  return planner.has_adapters() && !request.merge ? planner.adapters(notify) : planner.model();
} catch (const InputError& error) {
  throw InputError("cannot export {}: {}", saved.folder.string(), error.what());
} catch (const json::exception& error) {
  throw InputError("the {} of {} is malformed: {}", kPlanFile, saved.folder.string(), error.what());
}

std::vector<ExportPart> plan_export(const Reader& checkpoint, const ExportRequest& request,
                                    const Notify& notify) {
  return plan_export(
      SavedState{checkpoint.folder(), checkpoint.manifest(), model_of(checkpoint, request.type).attachments,
                 std::bind_front(&Reader::read, &checkpoint)},
      request, notify);
}

}  // namespace shardrun::checkpoint
