#pragma once

#include <filesystem>

#include "runtime/data/formats/records.h"

/// The one function of the module that links Arrow, which is loaded when a Parquet file is met. The caller
/// owns the reader. Throws InputError.
extern "C" [[gnu::visibility("default")]] shardrun::data::RecordReader* shardrun_read_parquet(
    const std::filesystem::path& file);
