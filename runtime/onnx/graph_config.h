#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/config/task.h"

namespace shardrun::onnx {

/// What the config.json beside a graph adds to it. The model may be of any architecture, so a field that is
/// not as transformers writes it counts as absent.
struct GraphConfig {
  std::string text = "{}";
  std::optional<std::int64_t> pad_token_id;
  std::map<std::string, std::int64_t> label2id;
  std::optional<config::Task> language_task;
  bool tie_word_embeddings = true;

  /// The config.json to export. `label_names` is empty unless the task is classification.
  std::string for_task(config::Task task, const std::vector<std::string>& label_names) const;
};

/// `file` may be empty. Throws InputError.
GraphConfig read_graph_config(const std::filesystem::path& file);

}  // namespace shardrun::onnx
