#pragma once

#include <filesystem>
#include <string>

#include <nlohmann/json_fwd.hpp>

#include "runtime/base/progress.h"
#include "runtime/config/task.h"

/// A repository may name Python classes of its own in an `auto_map`. transformers runs them only under
/// trust_remote_code, and otherwise takes its built-in class.
namespace shardrun::models {

/// The class that transformers would run for the task, or an empty string. `file` is a config.json or a
/// tokenizer_config.json, and may be absent.
std::string remote_class(const std::filesystem::path& file, config::Task task);

/// For a class that shardrun does not run. With `trusted`, throws InputError; otherwise says so.
void check_remote_code(const std::filesystem::path& file, config::Task task, bool trusted,
                       const Notify& notify);

/// For the config.json of an export that holds no code.
void drop_remote_code(nlohmann::json& fields);

}  // namespace shardrun::models
