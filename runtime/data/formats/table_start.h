#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "runtime/data/formats/records.h"

namespace shardrun::data {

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

}  // namespace shardrun::data
