#pragma once

#include "runtime/data/formats/records.h"

namespace shardrun::data {

/// JSON objects, one after another as in JSON Lines, or in one array.
std::unique_ptr<RecordReader> read_json_records(const std::filesystem::path& file, std::string text);

}  // namespace shardrun::data
