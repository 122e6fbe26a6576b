#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "runtime/base/progress.h"
#include "runtime/base/state.h"
#include "runtime/checkpoint/file_claims.h"
#include "runtime/checkpoint/float_types.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/group.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/reader.h"

namespace shardrun::checkpoint {

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";

/// A format of weights in which several processes can each fill in a part.
class WeightFiles {
 public:
  virtual ~WeightFiles() = default;

  /// The first is the one that holds the values, and has bytes().
  virtual std::vector<std::string> names() const = 0;
  virtual std::int64_t bytes() const = 0;
  /// Creates the files, with all but the values.
  virtual void begin(const Disk& disk, const std::filesystem::path& folder) const = 0;
  virtual void write(const File& file, const std::string& parameter, std::int64_t begin,
                     std::span<const float> values) const = 0;
};

struct ModelExport {
  std::vector<ParameterShape> parameters;
  FloatType type = FloatType::kF32;
  /// Needed on rank 0 alone. config.json is given the dtype.
  Attachments attachments;
  /// The tensors that keep fp32 whatever `type` is, because they hold integers.
  std::set<std::string> in_fp32;
  std::string weights_file = kWeightsFile;
  /// Null: safetensors in `weights_file`. Another format has its own types, and leaves config.json as it is.
  std::shared_ptr<const WeightFiles> files;
};

/// The files of `folder` that the export would replace, or remove because loaders would take them for parts
/// of the new model. One that it would write again as it is does not count.
std::vector<std::string> files_in_the_way(const std::filesystem::path& folder, const ModelExport& model);

/// Writes a Hugging Face folder. Each rank streams the masters among its `owned` ranges into one
/// model.safetensors. Files are replaced by rename once all are whole, so a failure leaves the folder as
/// it was. Files in the way that rank 0's `claims` do not let it replace are kept in a subfolder, and the
/// new ones are claimed. Every rank calls it.
void export_model(const OutputFolder& folder, const ModelExport& model, const std::vector<StateRange>& owned,
                  const StateReader& read, Group& group, FileClaims& claims, const Progress& progress,
                  const Notify& notify);

/// Describes the export of the model that a checkpoint holds.
ModelExport model_of(const Reader& checkpoint, FloatType type);

}  // namespace shardrun::checkpoint
