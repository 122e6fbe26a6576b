#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "runtime/checkpoint/model_export.h"
#include "runtime/checkpoint/planned_tensors.h"

/// A checkpoint names its tensors as the training program did, with any wrappers and adapters. Its attachment
/// export_plan.json says how they become the tensors that transformers or PEFT loads.
/// docs/internals/export.md describes the file.
namespace shardrun::checkpoint {

inline constexpr const char* kPlanFile = "export_plan.json";
inline constexpr int kPlanVersion = 1;
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";
inline constexpr const char* kAdapterTorchFile = "adapter_model.bin";
/// Beside an adapter of `shardrun train`: the config.json that it was trained with, and so its labels.
inline constexpr const char* kAdapterBaseConfigFile = "adapter_base_config.json";

/// Gives config.json that name, since with its own, loaders would look for a whole model in the folder.
void set_config_aside(Attachments& attachments);

struct ExportRequest {
  FloatType type = FloatType::kF32;
  /// Gives the model with its active adapters merged in, in place of the adapters.
  bool merge = false;
  /// If not empty, it takes the place of the base model that the checkpoint names.
  std::string base_model;
  /// Gives the folder of a path or hub id. It is called only for weights that the checkpoint lacks.
  std::function<std::filesystem::path(const std::string& name, const std::string& revision)> find_model;
};

/// One folder of an export.
struct ExportPart {
  /// Relative to the export's folder, and empty for that folder itself.
  std::string subfolder;
  /// For a message, such as "the adapter default". It is empty for a whole model.
  std::string description;
  ModelExport model;
  /// For export_model. The reader refers to the checkpoint, and is not thread-safe.
  std::vector<StateRange> ranges;
  StateReader read;
};

/// The first part is the export's own folder. Throws InputError if the export would not load, or would not
/// be the model that was trained.
std::vector<ExportPart> plan_export(SavedState saved, const ExportRequest& request, const Notify& notify);
std::vector<ExportPart> plan_export(const Reader& checkpoint, const ExportRequest& request,
                                    const Notify& notify);

}  // namespace shardrun::checkpoint
