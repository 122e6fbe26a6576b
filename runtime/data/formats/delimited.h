#pragma once

#include "runtime/data/formats/records.h"

namespace shardrun::data {

/// CSV and TSV with a header. The header shows the delimiter; `usual_delimiter` settles a tie.
std::unique_ptr<RecordReader> read_delimited(const std::filesystem::path& file, std::string text,
                                             char usual_delimiter);

}  // namespace shardrun::data
