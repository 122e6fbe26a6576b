#pragma once

#include <filesystem>
#include <optional>

#include "runtime/config/data_config.h"
#include "runtime/config/task.h"
#include "runtime/data/model_facts.h"

namespace shardrun::data {

/// All that decides a job's rows.
struct Request {
  config::DataConfig config;
  std::optional<config::Task> task;
  ModelFacts model;
  std::filesystem::path tokenizer_folder;
};

}  // namespace shardrun::data
