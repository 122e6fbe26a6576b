#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "runtime/base/progress.h"
#include "runtime/base/state.h"
#include "runtime/checkpoint/float_types.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/group.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/reader.h"

namespace shardrun::checkpoint {

struct ModelExport {
  std::vector<ParameterShape> parameters;
  FloatType type = FloatType::kF32;
  /// Needed on rank 0 alone. config.json is given the dtype.
  Attachments attachments;
  /// Files of an earlier model, removed unless they are among the attachments.
  std::vector<std::string> obsolete_files;
};

/// Writes a Hugging Face folder. Each rank streams the masters among its `owned` ranges into one
/// model.safetensors. Files are replaced by rename once all are whole, so a failure leaves the folder as
/// it was, and the folder may be the one that the model came from. Every rank calls it.
void export_model(const OutputFolder& folder, const ModelExport& model, const std::vector<StateRange>& owned,
                  const StateReader& read, Group& group, const Progress& progress);

/// The same from a verified checkpoint, in one process.
void export_checkpoint(const Reader& checkpoint, const std::filesystem::path& folder, FloatType type,
                       const Progress& progress);

}  // namespace shardrun::checkpoint
