#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "runtime/base/progress.h"
#include "runtime/base/state.h"
#include "runtime/config/model_config.h"
#include "runtime/models/description.h"
#include "runtime/onnx/graph_config.h"
#include "runtime/onnx/graph_model.h"

namespace shardrun::onnx {

/// An ONNX file as a model to train. Its weights stay on disk. Everything here throws an InputError that
/// names the file.
class TrainableGraph {
 public:
  /// `config_file` may be empty. It adds what a graph does not say: the labels' names and the padding's id.
  TrainableGraph(std::filesystem::path file, const std::filesystem::path& config_file);

  const std::filesystem::path& file() const { return file_; }
  const CompiledGraph& compiled() const { return compiled_; }
  /// Describes the graph before any head is added, which is what reading the data needs. `task` is the job's.
  models::Description description(std::optional<config::Task> task) const;

  /// Checks that the graph can do the task, and adds a head if it needs one and the job `trains`. Call it
  /// once.
  models::Description fit(config::Task task, const std::vector<std::string>& label_names,
                          const config::ModelConfig& model, std::uint64_t seed, bool trains);

  /// Returns a reader of the graph's weights, and tells the user which of its tensors are trained.
  StateReader initial_weights(const Notify& notify) const;
  /// The graph to export, without its weights' values.
  std::string skeleton() const;
  /// A hash of the file's nodes and constants, and of a few values from each weight.
  const std::string& fingerprint() const { return fingerprint_; }

 private:
  enum class Ending { kClasses, kVocabulary, kTokenStates, kRowStates };

  void prepare();
  void try_out();
  void read_ending();
  [[noreturn]] void refuse(const std::string& reason) const;

  std::filesystem::path file_;
  GraphConfig config_;
  Document document_;
  FlatGraph flat_;
  CompiledGraph compiled_;
  Ending ending_{};
  data::ModelFacts facts_;
  std::int64_t hidden_size_ = 0;
  std::string fingerprint_;
  std::vector<std::string> notes_;
};

}  // namespace shardrun::onnx
