#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/data/formats/records.h"

namespace shardrun::data {

using Fields = std::vector<std::string>;

/// Whether a table's first row is like the rows below it, and so is no header. Those have its number of
/// fields, or more.
bool is_row_of_data(const Fields& first, const std::vector<Fields>& below, const ReadOptions& options);

/// Detects a labelled file without a header: if each line of `text` has one of a few values at the same end,
/// returns the delimiter that sets it off.
std::optional<char> delimiter_of_labels(std::string_view text);

}  // namespace shardrun::data
