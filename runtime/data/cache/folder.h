#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "runtime/base/progress.h"
#include "runtime/data/cache/key.h"
#include "runtime/data/cache/row_file.h"

namespace shardrun::data {

/// Fills an empty file with a RowWriter.
using WriteRows = std::function<void(const File& file, const Progress& progress)>;

/// Returns the rows that a cache folder holds under `key`. If they are missing and several processes ask at
/// once, on any host, one writes them while the others wait and report its progress. The writer also removes
/// files that nobody needs any more. With `afresh`, no file from before the call is used. Throws
/// StorageError, and whatever `write` throws.
std::shared_ptr<const RowFile> cached_rows(const std::filesystem::path& folder, const CacheKey& key,
                                           bool afresh, const WriteRows& write, const Progress& progress);

/// Writes the rows for this process alone, in the system's temporary folder.
std::shared_ptr<const RowFile> uncached_rows(const WriteRows& write, const Progress& progress);

}  // namespace shardrun::data
