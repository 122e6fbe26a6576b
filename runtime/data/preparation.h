#pragma once

#include "runtime/base/files.h"
#include "runtime/base/progress.h"
#include "runtime/data/request.h"

namespace shardrun::data {

/// Reads, tokenises and checks the job's files, and writes a RowFile. Its memory does not grow with their
/// size. Throws InputError or StorageError.
void prepare_rows(const Request& request, const File& file, const Progress& progress, const Notify& notify);

}  // namespace shardrun::data
