#pragma once

#include "library/adoption.h"

/// The checkpoints of `shardrun train`, for a model of the user's. Every rank makes these calls.
namespace shardrun::library {

std::filesystem::path save(const Adopted& model, const std::filesystem::path& folder,
                           const SaveOptions& options, std::int64_t global_batch);

std::optional<LoadedCheckpoint> load(const Adopted& model, const std::filesystem::path& path,
                                     const LoadOptions& options);

}  // namespace shardrun::library
