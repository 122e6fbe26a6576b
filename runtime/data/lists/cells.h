#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/data/formats/records.h"

namespace shardrun::data {

/// The items of a flat list of strings or numbers, each as text. A CSV file holds one as JSON, or as Python
/// or NumPy prints it. Unset for anything else, and for a null `cell`.
std::optional<std::vector<std::string>> list_items(const Cell* cell);

/// The same for a record's column, where a plain text is the items between any of `separators`. Throws
/// InputError.
std::vector<std::string> items_at(const Record& record, const std::string& column,
                                  std::string_view separators);

/// The first of `names` that is a column of the record, or empty.
std::string first_column(const Record& record, const std::vector<std::string>& names);

}  // namespace shardrun::data
