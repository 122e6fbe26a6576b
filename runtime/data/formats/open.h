#pragma once

#include <filesystem>
#include <memory>

#include "runtime/data/formats/records.h"

namespace shardrun::data {

/// Chooses the format by the file's name and start. Each line of plain text is a record with the column
/// "text". `file` must outlive the reader and its records.
std::unique_ptr<RecordReader> open_records(const std::filesystem::path& file, const ReadOptions& options);

}  // namespace shardrun::data
