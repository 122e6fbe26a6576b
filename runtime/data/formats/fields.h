#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

/// One row of a CSV or TSV file.
namespace shardrun::data {

struct Dialect {
  char delimiter = ',';
  /// False in GLUE's TSV files, where a quote is an ordinary character.
  bool quoting = true;
  /// A space after a delimiter is part of it.
  bool spaced = false;
};

struct SplitRow {
  std::vector<std::string> fields;
  /// With its line end.
  std::size_t bytes = 0;
  /// Empty when the row is well formed.
  std::string fault;
  /// A quote in a field that is not quoted, which no program that quotes would write.
  bool bare_quote = false;
  /// A space follows each delimiter. In a spaced dialect, so may a quote.
  bool spaced = true;

  /// The fields that are not blank.
  std::size_t filled() const;
  bool blank() const { return fault.empty() && filled() == 0; }
  /// Whether the row has that many columns, ignoring the empty fields that spreadsheets add at the end.
  bool fits(std::size_t columns) const;
};

/// The row at the start of `text`.
SplitRow split_row(std::string_view text, Dialect dialect);

}  // namespace shardrun::data
