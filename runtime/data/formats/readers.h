#pragma once

#include "runtime/data/formats/header.h"
#include "runtime/data/formats/records.h"
#include "runtime/data/formats/text_stream.h"

/// The reader of each format, among which open_records() chooses.
namespace shardrun::data {

/// CSV and TSV with a header. `text` is at the start of its file.
std::unique_ptr<RecordReader> read_delimited(TextStream text, const TableStart& start,
                                             const ReadOptions& options);

/// JSON objects, one after another as in JSON Lines, or in one array. That may be under a key of the file's
/// only object, as in {"data": [...]}.
std::unique_ptr<RecordReader> read_json_records(TextStream text, const ReadOptions& options);

/// What a JSON value would be as a row's cell; null if `text` is not one.
Cell parse_cell(std::string_view text);

}  // namespace shardrun::data

/// The one function of the module that links Arrow, which is loaded when a Parquet file is met. The caller
/// owns the reader. Throws InputError.
extern "C" [[gnu::visibility("default")]] shardrun::data::RecordReader* shardrun_read_parquet(
    const std::filesystem::path& file);
