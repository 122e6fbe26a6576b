#include "runtime/checkpoint/model_export.h"

#include <algorithm>
#include <set>

#include <fcntl.h>
#include <nlohmann/json.hpp>

#include "runtime/base/model_folder.h"
#include "runtime/checkpoint/safetensors.h"

namespace shardrun::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kBlockNumel = 1 << 20;
constexpr const char* kPartialKind = "export";

std::string with_dtype(const std::string& config_json, FloatType type) {
  nlohmann::json config = nlohmann::json::parse(config_json);
  config["dtype"] = torch_name(type);
  // The name before transformers 4.56.
  if (config.contains("torch_dtype")) config["torch_dtype"] = torch_name(type);
  return config.dump(2) + "\n";
}

class Safetensors : public WeightFiles {
 public:
  explicit Safetensors(const ModelExport& model)
      : name_(model.weights_file), layout_(model.parameters, model.type, model.in_fp32) {}

  std::vector<std::string> names() const override { return {name_}; }
  std::int64_t bytes() const override { return layout_.file_bytes(); }
  void begin(const Disk& disk, const fs::path& folder) const override {
    disk.write_file(folder / name_, layout_.header());
  }
  void write(const File& file, const std::string& parameter, std::int64_t begin,
             std::span<const float> values) const override {
    layout_.write(file, parameter, begin, values);
  }

 private:
  std::string name_;
  SafetensorsLayout layout_;
};

void begin_files(const Disk& disk, const fs::path& partial, const ModelExport& model,
                 const WeightFiles& files) {
  disk.create_folder(partial);
  Attachments attachments = model.attachments;
  if (const auto config = attachments.find(kConfigFile); config != attachments.end() && !model.files) {
    config->second = with_dtype(config->second, model.type);
  }
  disk.write_files(partial, attachments);
  files.begin(disk, partial);
  // At its full length from the start, or an NFS client would pad another's part with zeros.
  std::error_code failure;
  const fs::path values = partial / files.names()[0];
  fs::resize_file(values, files.bytes(), failure);
  if (failure) throw Error("cannot write {}: {}", values.string(), failure.message());
}

/// Returns the number of elements written.
std::int64_t write_masters(const Disk& disk, const File& file, const WeightFiles& files,
                           std::vector<StateRange> ranges, const StateReader& read,
                           const Progress& progress) {
  std::erase_if(ranges, [](const StateRange& range) { return range.slot != kMasterSlot; });
  std::int64_t total = 0;
  for (const StateRange& range : ranges) total += range.numel;
  std::vector<float> buffer(std::min(total, kBlockNumel));
  std::int64_t done = 0;
  for (const StateRange& range : ranges) {
    for (StateRange part = range; part.begin < range.begin + range.numel; part.begin += part.numel) {
      part.numel = std::min(kBlockNumel, range.begin + range.numel - part.begin);
      const std::span values = std::span(buffer).first(part.numel);
      read(part, values);
      files.write(file, part.parameter, part.begin, values);
      progress("exporting the model", done += part.numel, total);
    }
  }
  disk.sync(file, [&](std::int64_t bytes) { progress("syncing the model", bytes, files.bytes()); });
  return total;
}

/// The weights come last, since they make the folder a model.
std::vector<std::string> names_of(const ModelExport& model) {
  std::vector<std::string> names;
  names.reserve(model.attachments.size());
  for (const auto& [name, content] : model.attachments) names.push_back(name);
  const std::vector<std::string> weights =
      model.files ? model.files->names() : std::vector<std::string>{model.weights_file};
  names.insert(names.end(), weights.begin(), weights.end());
  return names;
}

/// Those that exist under the export's names, and the other parts of a model.
std::set<std::string> displaced_files(const fs::path& folder, const ModelExport& model) {
  std::set<std::string> names;
  // Bare weights leave it to the user to put a configuration and a tokenizer beside them.
  const bool is_whole =
      model.attachments.contains(kConfigFile) || model.attachments.contains(kAdapterConfigFile);
  for (const std::string& name : model_files_in(folder)) {
    if (is_whole || is_weights_name(name)) names.insert(name);
  }
  for (const std::string& name : names_of(model)) {
    if (fs::is_regular_file(folder / name)) names.insert(name);
  }
  return names;
}

/// The folder stays a whole model meanwhile, as the files get second names and do not move.
void keep_aside(const OutputFolder& folder, const std::vector<std::string>& names, const Notify& notify) {
  const fs::path aside = folder.free_name("superseded-model");
  for (const std::string& name : names) {
    folder.disk().create_folder((aside / name).parent_path());
    folder.disk().duplicate(folder.path() / name, aside / name);
  }
  notify(fmt::format("the model's files that were in {} are now in {}; delete it when you no longer need it",
                     folder.path().string(), aside.string()));
}

void publish(const OutputFolder& folder, const fs::path& partial, const ModelExport& model,
             FileClaims& claims, const Notify& notify) {
  const fs::path& home = folder.path();
  std::set<std::string> stale = displaced_files(home, model);
  std::vector<std::string> others;
  for (const std::string& name : stale) {
    if (claims.claim_on(home, name) != Claim::kReplace) others.push_back(name);
  }
  const auto stays = [&](const std::string& name) { return same_content(home / name, partial / name); };
  if (!std::ranges::all_of(others, stays)) keep_aside(folder, others, notify);

  const std::vector<std::string> names = names_of(model);
  claims.add_written(partial, names);
  const Disk& disk = folder.disk();
  for (const std::string& name : names) {
    if (fs::path(name).has_parent_path()) disk.create_folder((home / name).parent_path());
    disk.rename(partial / name, home / name);
    stale.erase(name);
  }
  for (const std::string& name : stale) {
    disk.remove(home / name);
    std::error_code not_empty;
    if (fs::path(name).has_parent_path()) fs::remove((home / name).parent_path(), not_empty);
  }
  disk.remove(partial);
}

}  // namespace

std::vector<std::string> files_in_the_way(const fs::path& folder, const ModelExport& model) {
  std::vector<std::string> names;
  for (const std::string& name : displaced_files(folder, model)) {
    const auto own = model.attachments.find(name);
    const bool stays = own != model.attachments.end() && fs::file_size(folder / name) == own->second.size() &&
                       read_file(folder / name) == own->second;
    if (!stays) names.push_back(name);
  }
  return names;
}

void export_model(const OutputFolder& folder, const ModelExport& model, const std::vector<StateRange>& owned,
                  const StateReader& read, Group& group, FileClaims& claims, const Progress& progress,
                  const Notify& notify) {
  const fs::path partial = folder.partial(kPartialKind, group.token());
  const std::shared_ptr<const WeightFiles> files =
      model.files ? model.files : std::make_shared<Safetensors>(model);
  try {
    group.on_rank_zero([&] {
      folder.remove_partials(kPartialKind);
      begin_files(folder.disk(), partial, model, *files);
    });
    std::int64_t written = 0;
    group.on_all([&] {
      written = write_masters(folder.disk(), File(partial / files->names()[0], O_WRONLY), *files, owned, read,
                              progress);
    });
    written = group.sum(written);
    group.on_rank_zero([&] {
      std::int64_t expected = 0;
      for (const ParameterShape& parameter : model.parameters) expected += parameter.numel();
      if (written != expected)
        throw Error("the ranks exported {} of the model's {} elements", written, expected);
      publish(folder, partial, model, claims, notify);
    });
  } catch (const std::exception&) {
    std::error_code ignored;
    if (group.rank() == 0) fs::remove_all(partial, ignored);
    throw;
  }
}

ModelExport model_of(const Reader& checkpoint, FloatType type) {
  ModelExport model{.type = type, .attachments = checkpoint.attachments()};
  model.attachments.erase(kRankStatesFile);
  for (const TensorRecord& tensor : checkpoint.manifest().tensors)
    model.parameters.push_back(tensor.parameter);
  return model;
}

}  // namespace shardrun::checkpoint
