#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "runtime/base/key_value_store.h"
#include "runtime/base/progress.h"
#include "runtime/config/model_config.h"

namespace shardrun::worker {

inline constexpr const char* kGenerationFile = "generation_config.json";

/// The commits of repositories on the hub, by NAME@REVISION.
using Commits = std::map<std::string, std::string>;

/// The key in Commits of a repository that the job takes at `model`'s revision.
std::string commit_key(const std::string& name, const config::ModelConfig& model);

/// Where a model is on this host, but for the weights of a built-in one.
struct ModelFiles {
  /// Empty unless the model is an ONNX graph.
  std::filesystem::path graph;
  /// Empty for a graph that has none.
  std::filesystem::path config;
  std::filesystem::path tokenizer_folder;
  Commits commits;
  /// The folder of the adapter that the job names, if it does. The rest is then of its base, unless the
  /// adapter has its own.
  std::filesystem::path adapter;
};

/// The ranks of a job. Rank 0 chooses the commits, and the first rank of each node fetches the files for the
/// others there. By default, one process on its own.
struct Team {
  KeyValueStore* store = nullptr;
  int rank = 0;
  int local_rank = 0;
  /// Those of the run that the job continues. They hold, wherever their branches are now.
  Commits pinned;
  /// Keeps the ranks' messages about two models apart.
  std::string scope;
};

/// A job that loads its workload again gets the same files, unless it now continues another run, or none.
std::string store_key(const Team& team, std::string_view topic);

/// The first rank of a node does the work, and the others and later calls take its result.
std::vector<std::string> once_per_node(const Team& team, std::string_view topic,
                                       const std::function<std::vector<std::string>()>& work);

/// Downloads what it must. A folder or a repository stands for its graph only if it has no other weights.
/// Throws InputError.
ModelFiles locate(const config::ModelConfig& model, const Progress& progress, const Notify& notify,
                  const Team& team);

/// The folder of the weights, which are downloaded if `download` is set. Throws InputError.
std::filesystem::path locate_weights(const config::ModelConfig& model, const ModelFiles& files, bool download,
                                     const Progress& progress, const Notify& notify, const Team& team);

/// The folder with these files of a graph: its own, or the one above if its own is called "onnx", as on the
/// hub.
std::filesystem::path folder_with(const std::vector<std::string>& names, const std::filesystem::path& graph);

}  // namespace shardrun::worker
