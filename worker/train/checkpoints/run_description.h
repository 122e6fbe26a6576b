#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/base/state.h"
#include "runtime/config/job.h"

namespace shardrun::worker {

/// What is being trained, and on what.
struct RunDescription {
  struct Graph {
    std::filesystem::path file;
    /// What to export, without its weights' values.
    std::string skeleton;
    std::string fingerprint;
  };

  /// Resolved for the model, the data, and the batch of the run that it continues.
  config::Job job;
  config::Task task{};
  std::int64_t total_steps = 0;
  /// In the order given to the engine, under the names to export.
  std::vector<ParameterShape> parameters;
  /// The model's config.json, fitted to the task.
  std::string config_json;
  /// The files to export beside the weights, by name. On rank 0 alone.
  std::map<std::string, std::string> companions;
  /// Where the pretrained weights are, if there are any.
  std::filesystem::path weights_folder;
  std::filesystem::path tokenizer_folder;
  /// Of the repositories on the hub, by NAME@REVISION.
  std::map<std::string, std::string> commits;
  std::uint64_t data_fingerprint = 0;
  /// 0 when there is no validation data.
  std::uint64_t validation_fingerprint = 0;
  /// Set if the model is an ONNX file.
  std::optional<Graph> graph;
};

}  // namespace shardrun::worker
