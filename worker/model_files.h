#pragma once

#include <filesystem>

#include "runtime/base/progress.h"
#include "runtime/config/model_config.h"

namespace shardrun::worker {

/// Where a model is on this host, but for the weights of a built-in one.
struct ModelFiles {
  /// Empty unless the model is an ONNX graph.
  std::filesystem::path graph;
  /// Empty for a graph that has none.
  std::filesystem::path config;
  std::filesystem::path tokenizer_folder;
};

/// Downloads what it must. A folder or a repository stands for its graph only if it has no other weights.
/// Throws InputError.
ModelFiles locate(const config::ModelConfig& model, const Progress& progress);

}  // namespace shardrun::worker
