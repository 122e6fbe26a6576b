#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include "runtime/base/progress.h"
#include "runtime/base/state.h"
#include "runtime/config/model_config.h"
#include "runtime/config/task.h"
#include "runtime/models/description.h"
#include "runtime/models/model.h"

namespace shardrun::models {

struct BuildOptions {
  config::Task task{};
  c10::Device device = c10::kCPU;
  c10::ScalarType dtype = c10::kFloat;
  bool gradient_checkpointing = false;
  std::optional<config::LoraConfig> lora;
};

/// Builds the model of a description that for_task() gave. It allocates no weights.
std::unique_ptr<Model> build(const Description& description, const BuildOptions& options);

struct WeightOptions {
  std::filesystem::path folder;
  std::uint64_t seed = 0;
  bool ignore_mismatched_sizes = false;
  /// A job that does not train needs every weight from the folder.
  bool trains = true;
  /// The folder's vocabulary and the model's, which has new rows if it is larger.
  std::int64_t stored_words = 0;
  std::int64_t words = 0;
  /// The parameters that the caller reads from elsewhere, so the folder need not have them.
  std::set<std::string> given;
};

/// Reads any range of any master: from the folder's weights, or else drawn as a function of the seed,
/// the name and the element. Checks all names and shapes at once, and says what starts from scratch.
StateReader initial_weights(const Model& model, const WeightOptions& options, const Notify& notify);

/// By parameter, the tensors in a model's files that, joined end to end, are its values.
using StoredNames = std::map<std::string, std::vector<std::string>>;

/// Leaves out the parameters that are new or have grown. The folder must have weights.
StoredNames stored_names(const Model& model, const WeightOptions& options);

}  // namespace shardrun::models
