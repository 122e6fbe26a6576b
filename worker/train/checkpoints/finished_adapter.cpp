#include "worker/train/checkpoints/finished_adapter.h"

#include <algorithm>
#include <map>
#include <memory>
#include <utility>

#include <nlohmann/json.hpp>

#include "runtime/base/files.h"

namespace shardrun::worker {
namespace {

namespace fs = std::filesystem;
using checkpoint::SafetensorsReader;
using nlohmann::json;

// These names are in users' folders, so they must not change.
constexpr const char* kFolder = ".shardrun/merge";
constexpr const char* kRecordFile = "record.json";
constexpr const char* kOtherTensorsFile = "others.safetensors";

}  // namespace

void save_merge_inputs(const fs::path& output_dir, const MergeInputs& inputs, std::vector<StateRange> owned,
                       const StateReader& read, checkpoint::Group& group, const Progress& progress) {
  const checkpoint::OutputFolder folder(output_dir / kFolder);
  checkpoint::ModelExport model{.parameters = inputs.other_tensors, .weights_file = kOtherTensorsFile};
  group.on_rank_zero([&] {
    json record{{"run_id", inputs.run_id}, {"files", json::array()}};
    for (const auto& [name, content] : inputs.attachments) {
      if (name != checkpoint::kPlanFile) record["files"].push_back(name);
    }
    model.attachments[kRecordFile] = record.dump();
    model.attachments[checkpoint::kPlanFile] = inputs.attachments.at(checkpoint::kPlanFile);
    folder.disk().remove(folder.path());
    folder.disk().create_folder(folder.path());
  });
  std::erase_if(owned, [&](const StateRange& range) {
    return std::ranges::count(model.parameters, range.parameter, &ParameterShape::name) == 0;
  });
  checkpoint::FileClaims none;
  checkpoint::export_model(folder, model, owned, read, group, none, progress,
                           [](const std::string& /*line*/) {});
}

std::optional<checkpoint::SavedState> open_finished_adapter(const fs::path& output_dir) try {
  const fs::path folder = output_dir / kFolder;
  if (!fs::exists(output_dir / checkpoint::kAdapterWeightsFile) || !fs::exists(folder / kOtherTensorsFile))
    return std::nullopt;
  const json record = json::parse(read_file(folder / kRecordFile));
  checkpoint::SavedState saved{.folder = output_dir};
  saved.manifest.run[checkpoint::kRunId] = record.at("run_id");
  saved.manifest.values[checkpoint::kWithoutFrozenValue] = 1;
  for (const std::string name : record.at("files")) {
    const bool is_aside = name == checkpoint::kConfigFile;
    saved.attachments[name] = read_file(output_dir / (is_aside ? checkpoint::kAdapterBaseConfigFile : name));
  }
  const json plan =
      json::parse(saved.attachments[checkpoint::kPlanFile] = read_file(folder / checkpoint::kPlanFile));

  using File = std::shared_ptr<const SafetensorsReader>;
  std::map<std::string, std::pair<File, std::string>> places;
  const File adapter = std::make_shared<SafetensorsReader>(output_dir / checkpoint::kAdapterWeightsFile);
  for (const json& entry : plan.at("adapters").at(0).at("tensors")) {
    const std::string name = entry.at("name");
    if (!adapter->tensors().contains(name)) throw InputError("{} lacks {}", adapter->path().string(), name);
    places[entry.at("source")] = {adapter, name};
  }
  const File others = std::make_shared<SafetensorsReader>(folder / kOtherTensorsFile);
  for (const auto& [name, tensor] : others->tensors()) places[name] = {others, name};
  for (const auto& [name, place] : places)
    saved.manifest.tensors.push_back({.parameter = {name, place.first->tensors().at(place.second).shape}});
  saved.read = [places = std::move(places)](const StateRange& range, std::span<float> out) {
    const auto& [file, name] = places.at(range.parameter);
    file->read(name, range.begin, out);
  };
  return saved;
} catch (const json::exception& error) {
  throw InputError("{} is damaged, so name a checkpoint: {}", (output_dir / kFolder).string(), error.what());
}

}  // namespace shardrun::worker
