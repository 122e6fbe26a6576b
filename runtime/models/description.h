#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "runtime/config/task.h"
#include "runtime/data/dataset.h"

namespace shardrun::models {

/// A checked config.json. Everything here throws InputError.
struct Description {
  std::string model_type;
  std::string config_json;
  std::int64_t hidden_size = 0;
  data::ModelFacts facts;
  /// The fields that config_overrides has set.
  std::vector<std::string> overridden;
};

/// `overrides` as in config::ModelConfig.
Description describe(const std::filesystem::path& config_file, const std::string& overrides);

/// The description with a task's head and labels; its config.json is the one to export. A `vocab_size`
/// above the description's replaces it.
Description for_task(const Description& description, config::Task task,
                     const std::vector<std::string>& label_names, std::int64_t vocab_size = 0);

/// Throws unless the model can do the task.
void check_task(const Description& description, config::Task task);

/// These two serve the config.json of any model_type. The first reads its classes. The second writes those of
/// a task, and refuses to undo a field in `overridden`.
void read_labels(const nlohmann::json& fields, data::ModelFacts& facts);
void set_head(nlohmann::json& fields, config::Task task, const std::vector<std::string>& label_names,
              const std::vector<std::string>& overridden);

}  // namespace shardrun::models
