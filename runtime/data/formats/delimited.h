#pragma once

#include "runtime/data/formats/header.h"
#include "runtime/data/formats/records.h"
#include "runtime/data/formats/text_stream.h"

namespace shardrun::data {

/// CSV and TSV with a header. `text` is at the start of its file.
std::unique_ptr<RecordReader> read_delimited(TextStream text, const TableStart& start,
                                             const ReadOptions& options);

}  // namespace shardrun::data
