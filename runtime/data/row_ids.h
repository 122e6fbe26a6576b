#pragma once

#include <string>
#include <vector>

#include "runtime/data/formats/records.h"

namespace shardrun::data {

/// What the rows to predict call themselves, so that a prediction can be joined to its row.
struct RowIds {
  /// Empty if the first row has no such column.
  std::string column;
  /// By row; empty where one has none.
  std::vector<std::string> values;
  /// All are whole numbers, and none is a string in its file.
  bool numbers = true;

  void add(const Record& record, bool is_first);
};

}  // namespace shardrun::data
