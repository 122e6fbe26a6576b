#include "worker/train/model_files.h"

#include <algorithm>
#include <map>
#include <memory>
#include <sstream>
#include <utility>

#include <fmt/ranges.h>

#include "runtime/base/error.h"
#include "runtime/base/input_limits.h"
#include "runtime/base/text.h"
#include "runtime/checkpoint/export_plan.h"
#include "runtime/data/tokenizer/files.h"
#include "runtime/hub/hub.h"
#include "runtime/onnx/file/reader.h"
#include "worker/train/stored_adapter.h"

namespace shardrun::worker {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

bool is_graph(const fs::path& file) { return lower_case(file.extension().string()) == ".onnx"; }

/// Empty if there is none.
std::string commit_of(const Commits& commits, const std::string& key) {
  return commits.contains(key) ? commits.at(key) : "";
}

class Locator {
 public:
  Locator(const config::ModelConfig& model, const Progress& progress, const Notify& notify, const Team& team)
      : model_(model), progress_(progress), notify_(notify), team_(team) {}

  ModelFiles locate() {
    ModelFiles files = find();
    const auto changed = [](const auto& entry) {
      return entry.second.repository->commit() != entry.second.first_commit;
    };
    if (std::ranges::any_of(opened_, changed)) files = find();
    for (const auto& [name, opened] : opened_) {
      const std::string commit = opened.repository->commit();
      if (!commit.empty()) files.commits[commit_key(name, model_)] = commit;
      if (team_.store != nullptr && team_.rank == 0)
        team_.store->set(store_key(team_, "commit/" + name), commit);
      if (const std::string outage = opened.repository->outage(); !outage.empty()) {
        notify_(fmt::format("using commit {} of {} from the cache ({})", commit.substr(0, 7), name,
                            outage.substr(0, outage.find(';'))));
      }
    }
    if (team_.store != nullptr && team_.rank == 0) team_.store->set(store_key(team_, kCommitsChosen), "");
    return files;
  }

 private:
  static constexpr const char* kCommitsChosen = "commits";

  struct Opened {
    std::unique_ptr<hub::Repository> repository;
    std::string first_commit;
  };

  ModelFiles find() {
    const std::string& name = model_.name_or_path;
    const bool is_file = fs::is_regular_file(name);
    if (is_file && is_graph(name)) {
      return with_config_and_tokenizer(name, folder_with({"config.json"}, name),
                                       folder_with(data::tokenizer_file_names(), name));
    }
    ModelFiles files = with_config_and_tokenizer(is_file ? fs::path() : fetch_graph(), name, name);
    if (files.graph.empty() && !(model_.config_name.empty() && fs::exists(files.config)))
      files.adapter = fetch_adapter(open(name));
    // A cache that transformers filled knows of this file only for a model that generates.
    if (generates(files.config)) open(name).fetch({kGenerationFile});
    open(name).fetch_if_reachable({kGenerationFile});
    if (has_other_media(files.config)) {
      open(name).fetch_if_reachable(
          {"preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"});
    }
    return files;
  }

  static bool has_other_media(const fs::path& config) {
    return fs::is_regular_file(config) && read_json_file(config).find("\"text_config\"") != std::string::npos;
  }

  static bool generates(const fs::path& config) {
    const std::string text = fs::is_regular_file(config) ? read_json_file(config) : "";
    const auto has = [&](const char* head) { return text.find(head) != std::string::npos; };
    return has("ForCausalLM\"") || has("LMHeadModel\"") || has("ForConditionalGeneration\"");
  }

  hub::Repository& open(const std::string& name) {
    if (opened_.contains(name)) return *opened_.at(name).repository;
    hub::Request request{name, model_.revision, model_.cache_dir, data::tokenizer_file_names()};
    request.files.insert(request.files.end(), {"model.safetensors", "model.onnx", "onnx/model.onnx",
                                               checkpoint::kAdapterConfigFile});
    request.commit = commit_of(team_.pinned, commit_key(name, model_));
    // The model's moves once its weights are there.
    request.moves_ref = request.commit.empty() && name != model_.name_or_path;
    if (team_.rank > 0) {
      team_.store->get(store_key(team_, kCommitsChosen));
      request.commit = team_.store->try_get(store_key(team_, "commit/" + name)).value_or(request.commit);
    }
    Opened opened{hub::open(request, progress_, notify_)};
    opened.first_commit = opened.repository->commit();
    return *opened_.emplace(name, std::move(opened)).first->second.repository;
  }

  /// Empty unless the repository has an adapter, and no whole model.
  static fs::path fetch_adapter(hub::Repository& repository) {
    repository.fetch_if_reachable({checkpoint::kConfigFile, checkpoint::kAdapterConfigFile});
    const fs::path folder = repository.fetch({});
    if (fs::exists(folder / checkpoint::kConfigFile) || !fs::exists(folder / checkpoint::kAdapterConfigFile))
      return {};
    const bool is_safe = repository.has(checkpoint::kAdapterWeightsFile);
    return repository.fetch({checkpoint::kAdapterBaseConfigFile,
                             is_safe ? checkpoint::kAdapterWeightsFile : checkpoint::kAdapterTorchFile});
  }

  /// Empty if the model is not one.
  fs::path fetch_graph() {
    hub::Repository& repository = open(model_.name_or_path);
    for (const std::string weights : {"model.safetensors", "pytorch_model.bin"}) {
      if (repository.has(weights) || repository.has(weights + ".index.json")) return {};
    }
    for (const fs::path name : {"model.onnx", "onnx/model.onnx"}) {
      if (!repository.has(name)) continue;
      fs::path graph = repository.fetch({name}) / name;
      if (fs::is_directory(model_.name_or_path)) return graph;
      Names files{name};
      try {
        for (const std::string& data : onnx::external_files(graph))
          files.push_back(name.parent_path() / data);
      } catch (const InputError&) {
        return graph;  // Reading it says what is wrong.
      }
      return repository.fetch(files) / name;
    }
    std::vector<fs::path> graphs;
    std::error_code not_a_folder;
    for (const fs::path& file : fs::directory_iterator(model_.name_or_path, not_a_folder)) {
      if (is_graph(file)) graphs.push_back(file);
    }
    if (graphs.size() > 1) {
      throw InputError("{} has {} ONNX files; give one of them as model_name_or_path", model_.name_or_path,
                       graphs.size());
    }
    return graphs.empty() ? fs::path() : graphs[0];
  }

  ModelFiles with_config_and_tokenizer(const fs::path& graph, const std::string& config_home,
                                       const std::string& tokenizer_home) {
    fs::path config = model_.config_name.empty() ? config_home : model_.config_name;
    if (!fs::is_regular_file(config)) config = open(config).fetch({"config.json"}) / "config.json";
    if (!graph.empty() && model_.config_name.empty() && !fs::exists(config)) config.clear();
    const std::string& tokenizer = model_.tokenizer_name.empty() ? tokenizer_home : model_.tokenizer_name;
    return {graph, config, fetch_tokenizer(open(tokenizer))};
  }

  static fs::path fetch_tokenizer(hub::Repository& repository) {
    // config.json may name the tokenizer's class.
    repository.fetch({"config.json"});
    const fs::path folder = repository.fetch({kTokenizerFiles.begin(), kTokenizerFiles.end()});
    repository.fetch_if_reachable(data::tokenizer_file_names());
    if (!data::has_vocabulary(folder)) repository.fetch({kVocabularyFiles.begin(), kVocabularyFiles.end()});
    Names templates = repository.list(kChatTemplateFolder);
    std::erase_if(templates, [](const std::string& name) { return !data::is_chat_template(name); });
    return repository.fetch(templates);
  }

  const config::ModelConfig& model_;
  const Progress& progress_;
  const Notify& notify_;
  const Team& team_;
  std::map<std::string, Opened> opened_;
};

ModelFiles locate_one(const config::ModelConfig& model, const Progress& progress, const Notify& notify,
                      const Team& team) {
  const Names found = once_per_node(team, "files", [&]() -> Names {
    const ModelFiles files = Locator(model, progress, notify, team).locate();
    Names fields{files.graph, files.config, files.tokenizer_folder, files.adapter};
    for (const auto& [key, commit] : files.commits) fields.insert(fields.end(), {key, commit});
    return fields;
  });
  ModelFiles files{found.at(0), found.at(1), found.at(2), {}, found.at(3)};
  for (std::size_t at = 4; at < found.size(); at += 2) files.commits[found[at]] = found.at(at + 1);
  return files;
}

}  // namespace

std::string commit_key(const std::string& name, const config::ModelConfig& model) {
  return name + '@' + model.revision;
}

std::string store_key(const Team& team, std::string_view topic) {
  return fmt::format("hub/{}/{}{}", team.pinned, team.scope, topic);
}

Names once_per_node(const Team& team, std::string_view topic, const std::function<Names()>& work) {
  if (team.store == nullptr) return work();
  const std::string key = store_key(team, fmt::format("{}/{}", topic, team.rank - team.local_rank));
  if (team.local_rank == 0 && !team.store->try_get(key)) {
    Names result = work();
    team.store->set(key, fmt::to_string(fmt::join(result, std::string_view("\0", 1))) + '\0');
    return result;
  }
  Names result;
  std::istringstream fields(team.store->get(key));
  for (std::string field; std::getline(fields, field, '\0');) result.push_back(field);
  // Agents on one host may each have a container, and so a cache, of their own.
  const auto unseen = [](const std::string& field) {
    std::error_code ignored;
    return field.starts_with('/') && !fs::exists(field, ignored);
  };
  return std::ranges::any_of(result, unseen) ? work() : result;
}

ModelFiles locate(const config::ModelConfig& model, const Progress& progress, const Notify& notify,
                  const Team& team) {
  ModelFiles own = locate_one(model, progress, notify, team);
  if (own.adapter.empty()) return own;
  config::ModelConfig base = base_of_adapter(model, own.adapter);
  const fs::path trained_config = own.adapter / checkpoint::kAdapterBaseConfigFile;
  if (!model.config_name.empty()) base.config_name = own.config;
  if (base.config_name.empty() && fs::exists(trained_config)) base.config_name = trained_config;
  if (!model.tokenizer_name.empty() || data::has_vocabulary(own.tokenizer_folder))
    base.tokenizer_name = own.tokenizer_folder;
  Team for_base = team;
  for_base.scope = "base/";
  ModelFiles files = locate_one(base, progress, notify, for_base);
  if (!files.adapter.empty()) {
    throw InputError("the base of the adapter {} is {}, which is an adapter too; merge that one first",
                     model.name_or_path, base.name_or_path);
  }
  files.adapter = own.adapter;
  files.commits.merge(own.commits);
  return files;
}

fs::path locate_weights(const config::ModelConfig& model, const ModelFiles& files, bool download,
                        const Progress& progress, const Notify& notify, const Team& team) {
  const std::string key = commit_key(model.name_or_path, model);
  const bool is_built_in = files.graph.empty();
  if (!is_built_in && !files.commits.contains(key)) return files.graph.parent_path();
  const hub::Request request{.name_or_path = model.name_or_path,
                             .revision = model.revision,
                             .cache_dir = model.cache_dir,
                             .weights = download && is_built_in,
                             .commit = commit_of(files.commits, key),
                             .moves_ref = (download || !is_built_in) && !team.pinned.contains(key)};
  const Names found =
      once_per_node(team, "weights", [&]() -> Names { return {hub::fetch(request, progress, notify)}; });
  return is_built_in ? fs::path(found.at(0)) : files.graph.parent_path();
}

fs::path folder_with(const Names& names, const fs::path& graph) {
  const fs::path folder = graph.parent_path();
  const bool here =
      std::ranges::any_of(names, [&](const std::string& name) { return fs::exists(folder / name); });
  return here || folder.filename() != "onnx" ? folder : folder.parent_path();
}

}  // namespace shardrun::worker
