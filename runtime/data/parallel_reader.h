#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "runtime/data/formats/records.h"
#include "runtime/data/rows.h"

namespace shardrun::data {

struct ReadSteps {
  /// False at the end.
  std::function<bool(Record& record)> next;
  /// Adds one row. It alone runs on other threads, and no two calls at once have the same `thread`.
  std::function<void(const Record& record, std::int64_t thread, Rows& rows)> convert;
  /// Takes a run of records with their rows, in the order of the input.
  std::function<void(std::span<const Record> records, const Rows& rows)> collect;
};

/// Holds a bounded number of records at a time. Of several exceptions, it throws that of the earliest record.
void read_in_parallel(std::int64_t threads, const ReadSteps& steps);

}  // namespace shardrun::data
