#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/data/formats/records.h"

namespace shardrun::data {

using Fields = std::vector<std::string>;

/// Where the header of a CSV or TSV file is, and what it shows.
struct TableStart {
  /// The bytes before the header.
  std::size_t offset = 0;
  char delimiter = ',';
  /// The first line above the header that is not blank, if there is one.
  std::string title;
  /// The header's names are such that this is surely a table, whatever the file is called.
  bool certain = false;
};

/// `text` is the start of the file. The first line is the header, unless a later one has more of the names
/// in `options`. The header shows the delimiter; `usual_delimiter` settles a tie.
TableStart find_table_start(std::string_view text, char usual_delimiter, const ReadOptions& options);

/// Whether a table's first row is like the rows below it, and so is no header. Those have its number of
/// fields, or more.
bool is_row_of_data(const Fields& first, const std::vector<Fields>& below, const ReadOptions& options);

/// Detects a labelled file without a header: if each line of `text` has one of a few values at the same end,
/// returns the delimiter that sets it off.
std::optional<char> delimiter_of_labels(std::string_view text);

}  // namespace shardrun::data
