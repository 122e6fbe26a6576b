#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include <nlohmann/json_fwd.hpp>

#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/safetensors.h"
#include "runtime/checkpoint/weight_edits.h"

namespace shardrun::checkpoint {

/// The attachment with an adapter's tensors that are no parameters or buffers, such as an encoded prompt.
inline constexpr const char* kComputedTensorsFile = "adapter_computed.safetensors";
/// In a manifest's `values`: 1 if the frozen parameters were left out.
inline constexpr const char* kWithoutFrozenValue = "without_frozen";

/// What an export reads: a checkpoint, or files that stand for one.
struct SavedState {
  std::filesystem::path folder;
  Manifest manifest;
  Attachments attachments;
  StateReader read;
};

/// Without the parts that torch.compile and PyTorch's activation checkpointing add.
std::string unwrapped_name(const std::string& name);

/// A hash of the values in fp32, and so the same in whichever type and file they are stored.
std::int64_t checksum_of_values(const LazyTensor& tensor);

/// Gives the tensors that the entries of an export's plan describe. It throws InputError for one that it
/// cannot find, and nlohmann's exceptions for an entry that is malformed.
class PlannedTensors {
 public:
  using FindBase = std::function<std::filesystem::path()>;

  PlannedTensors(SavedState checkpoint, FindBase find_base);

  /// Whether an optimizer has updated the entry's source.
  bool was_trained(const nlohmann::json& entry) const;
  /// Finds all that the entry needs, and reads values only to compare a checksum. Returns its name and shape.
  ParameterShape check(const nlohmann::json& entry);
  /// The result refers to this object.
  LazyTensor open(const nlohmann::json& entry);

 private:
  LazyTensor stored(const std::string& name) const;
  LazyTensor source(const nlohmann::json& entry);
  LazyTensor from_base(const ParameterShape& wanted, const nlohmann::json& entry);

  SavedState checkpoint_;
  std::map<std::string, const TensorRecord*> records_;
  std::optional<SafetensorsReader> computed_;
  FindBase find_base_;
  std::filesystem::path base_folder_;
  std::optional<ModelWeights> base_;
};

}  // namespace shardrun::checkpoint
