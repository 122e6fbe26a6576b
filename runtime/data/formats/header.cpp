#include "runtime/data/formats/header.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include <absl/strings/ascii.h>

#include "runtime/base/numbers.h"
#include "runtime/data/formats/fields.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

/// How often each value of a column occurs.
using Counts = std::map<std::string_view, std::size_t>;

/// What a column says of its first field, from the weakest sign to the strongest.
enum class Sign { kNone, kLikeValues, kNewAmongClasses, kProse, kNumber, kWordOverNumbers, kKnownName };

constexpr int kWordsOfProse = 7;
constexpr int kMaxTitleLines = 30;

bool has_letter(std::string_view field) { return std::ranges::any_of(field, absl::ascii_isalpha); }

/// True for a date or a list of numbers too.
bool starts_as_number(std::string_view field) {
  const std::size_t first = field.find_first_not_of("[ +-.");
  return first != std::string_view::npos && field[first] >= '0' && field[first] <= '9';
}

/// "3class" above plain numbers is a name.
bool fits_numbers(std::string_view first, const Counts& counts) {
  return starts_as_number(first) &&
         (!has_letter(first) || to_number<double>(first) ||
          std::ranges::any_of(counts, [](const auto& value) { return has_letter(value.first); }));
}

/// The share of values that occur once estimates the chance that a row has a new one.
bool are_classes(const Counts& counts, std::size_t rows) {
  const std::size_t singles =
      std::ranges::count_if(counts, [](const auto& value) { return value.second == 1; });
  return 10 * singles <= rows;
}

/// A question above answers may be a survey's header.
bool is_prose(std::string_view first, const Counts& counts) {
  if (!first.ends_with('?')) return ends_as_sentence(first) || count_words(first) >= kWordsOfProse;
  const std::size_t questions =
      std::ranges::count_if(counts, [](const auto& value) { return value.first.ends_with('?'); });
  return 10 * questions > counts.size();
}

/// "Hello there", but not "Review Text".
bool is_phrase(std::string_view field) {
  const auto starts_small_word = [](char a, char b) { return a == ' ' && absl::ascii_islower(b); };
  return is_sentence(field) || std::ranges::adjacent_find(field, starts_small_word) != field.end();
}

Sign sign_of(std::string_view first, const std::vector<Fields>& below, std::size_t column,
             const ReadOptions& options) {
  Counts counts;
  for (const Fields& row : below) ++counts[trim(row[column])];
  counts.erase("");
  const bool recurs = counts.contains(first);
  const bool prose = is_prose(first, counts);
  // A job may have taken a row's text for a name, so naming prose only keeps it from counting as data.
  if (!recurs && (among(options.usual_columns, first) || (among(options.text_columns, first) && !prose))) {
    return Sign::kKnownName;
  }
  if (first.empty() || counts.empty()) return Sign::kNone;
  if (std::ranges::all_of(counts, [](const auto& value) { return starts_as_number(value.first); })) {
    return fits_numbers(first, counts) ? Sign::kNumber : Sign::kWordOverNumbers;
  }
  if (recurs) return prose ? Sign::kProse : Sign::kLikeValues;
  if (are_classes(counts, below.size())) return Sign::kNewAmongClasses;
  if (among(options.named_columns, first)) return Sign::kNone;
  if (prose) return Sign::kProse;
  return is_phrase(first) ? Sign::kLikeValues : Sign::kNone;
}

/// Prose has a space after its commas, and a table has none.
bool has_labels_at(const std::set<std::string_view>& lines, char delimiter, bool at_start) {
  Counts counts;
  for (const std::string_view line : lines) {
    const std::size_t at = at_start ? line.find(delimiter) : line.rfind(delimiter);
    if (at == std::string_view::npos || (delimiter != '\t' && line.substr(at + 1).starts_with(' ')))
      return false;
    const std::string_view label = trim(at_start ? line.substr(0, at) : line.substr(at + 1));
    if (is_sentence(label)) return false;
    if (!label.empty()) ++counts[label];
  }
  return counts.size() > 1 && 2 * counts.size() <= lines.size() && are_classes(counts, lines.size());
}

/// A data frame without names calls its columns 0, 1 and so on. Its index has an empty name.
bool numbers_its_columns(Fields names) {
  std::erase(names, "");
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (names[i] != std::to_string(i)) return false;
  }
  return true;
}

char find_delimiter(std::string_view text, char usual) {
  char best = usual;
  std::size_t most = 1;
  for (const char delimiter : std::array{usual, '\t', ',', ';', '|'}) {
    const SplitRow header = split_row(text, {.delimiter = delimiter});
    // A bar is more often part of a name than a delimiter.
    if (header.fault.empty() && header.fields.size() > most && (delimiter != '|' || most == 1)) {
      best = delimiter;
      most = header.fields.size();
    }
    // A column's name may have a comma in it, but not a tab.
    if (best == '\t' && most > 1) break;
  }
  return best;
}

std::size_t count_names(const SplitRow& row, const std::vector<std::string>& names) {
  return std::ranges::count_if(names, [&](const std::string& name) { return among(row.fields, name); });
}

/// How well a line would do as the header.
struct Candidate {
  Candidate(std::string_view text, char usual_delimiter, const ReadOptions& options)
      : delimiter(find_delimiter(text, usual_delimiter)) {
    const SplitRow row = split_row(text, {.delimiter = delimiter});
    filled = row.filled();
    usual = count_names(row, options.usual_columns);
    named = count_names(row, options.named_columns);
    has_all_named = named > 0 && named == options.named_columns.size();
  }

  char delimiter;
  std::size_t filled;
  /// How many it has of the usual names, and of those that the job gives.
  std::size_t usual;
  std::size_t named;
  bool has_all_named;
};

/// Whether `later` is the header, and `first` only a title. One usual name is no proof, since a row of data
/// may have the label "text"; the title must then also be narrower than the table.
bool replaces(const Candidate& later, const Candidate& first) {
  if (first.has_all_named) return false;
  if (later.has_all_named) return true;
  return later.usual > first.usual && (later.filled > first.filled || (later.usual > 1 && first.usual == 0));
}

std::size_t after_blank_lines(std::string_view text, std::size_t at) {
  const std::string_view rest = text.substr(at);
  return at + (rest.substr(0, rest.find_first_not_of(" \t,;\n")).rfind('\n') + 1);
}

}  // namespace

TableStart find_table_start(std::string_view text, char usual_delimiter, const ReadOptions& options) {
  std::size_t top = 0;
  // Excel's way to state the delimiter.
  if (text.starts_with("sep=") && text.find('\n') == 5) {
    usual_delimiter = text[4];
    top = 6;
  }
  top = after_blank_lines(text, top);
  Candidate header(text.substr(top), usual_delimiter, options);
  TableStart start{.offset = top};
  bool in_quotes = false;
  std::size_t at = top;
  for (int line = 0; line < kMaxTitleLines; ++line) {
    const std::size_t end = text.find('\n', at);
    if (end == std::string_view::npos) break;
    in_quotes = in_quotes != (std::count(text.begin() + at, text.begin() + end, '"') % 2 == 1);
    at = after_blank_lines(text, end + 1);
    const Candidate later(text.substr(at, text.find('\n', at) - at), usual_delimiter, options);
    if (in_quotes || !replaces(later, header)) continue;
    header = later;
    start = {.offset = at, .title = excerpt(text.substr(top, text.find('\n', top) - top))};
  }
  start.delimiter = header.delimiter;
  start.certain = header.usual > 1 || (header.has_all_named && header.filled > 1);
  return start;
}

bool is_row_of_data(const Fields& first, const std::vector<Fields>& below, const ReadOptions& options) {
  const auto seen_before = [&](const std::string& name) { return among(options.earlier_columns, name); };
  // A test file may lack the labels' column, or add one of its own.
  const std::size_t shared = std::ranges::count_if(first, seen_before);
  if (numbers_its_columns(first) || shared == first.size() ||
      (shared > 1 && shared == options.earlier_columns.size()))
    return false;
  Sign strongest = Sign::kNone;
  for (std::size_t column = 0; column < first.size(); ++column) {
    strongest = std::max(strongest, sign_of(trim(first[column]), below, column, options));
  }
  return strongest == Sign::kLikeValues || strongest == Sign::kProse || strongest == Sign::kNumber;
}

std::optional<char> delimiter_of_labels(std::string_view text) {
  // A last line without an end may be cut short.
  std::set<std::string_view> lines;
  for (std::size_t end = text.find('\n'); end != std::string_view::npos; end = text.find('\n')) {
    if (!trim(text.substr(0, end)).empty()) lines.insert(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  for (const char delimiter : {'\t', ';', ',', '|'}) {
    if (has_labels_at(lines, delimiter, false) || has_labels_at(lines, delimiter, true)) return delimiter;
  }
  return std::nullopt;
}

}  // namespace shardrun::data
