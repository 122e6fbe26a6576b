#include "runtime/data/formats/delimited.h"

#include <array>

#include <fmt/ranges.h>

#include "runtime/data/formats/text_file.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

struct Dialect {
  char delimiter = ',';
  /// False in GLUE's TSV files, where a quote is an ordinary character.
  bool quoting = true;
};

struct SplitRow {
  std::vector<std::string> fields;
  /// With its line end.
  std::size_t bytes = 0;
  /// Empty when the row is well formed.
  std::string_view fault;
  /// A quote in a field that is not quoted, which no program that quotes would write.
  bool bare_quote = false;

  bool blank() const {
    return fault.empty() &&
           std::ranges::all_of(fields, [](const auto& field) { return trim(field).empty(); });
  }

  /// Spreadsheets add empty fields at the end.
  bool fits(std::size_t columns) const {
    return fault.empty() && fields.size() >= columns &&
           std::all_of(fields.begin() + columns, fields.end(),
                       [](const auto& field) { return field.empty(); });
  }
};

/// Returns the position after the closing quote, or npos.
std::size_t unquote(std::string_view text, std::size_t opening, std::string& field) {
  for (std::size_t at = opening + 1;;) {
    const std::size_t quote = text.find('"', at);
    if (quote == std::string_view::npos) return quote;
    field += text.substr(at, quote - at);
    if (!text.substr(quote).starts_with("\"\"")) return quote + 1;
    field += '"';
    at = quote + 2;
  }
}

SplitRow split_row(std::string_view text, Dialect dialect) {
  const auto field_end = [&](std::size_t from) -> std::size_t {
    const auto ends = [&](char c) { return c == dialect.delimiter || c == '\n'; };
    return std::find_if(text.begin() + from, text.end(), ends) - text.begin();
  };
  SplitRow row;
  for (std::size_t at = 0;; ++at) {
    std::string& field = row.fields.emplace_back();
    const std::size_t first = std::min(text.find_first_not_of(' ', at), text.size());
    if (dialect.quoting && text.substr(first).starts_with('"')) {
      const std::size_t closed = unquote(text, first, field);
      at = field_end(std::min(closed, text.size()));
      if (closed == std::string_view::npos) {
        row.fault = "a field's opening quote is never closed";
      } else if (!trim(text.substr(closed, at - closed)).empty()) {
        row.fault = "a quoted field goes on after its closing quote";
      }
    } else {
      field = text.substr(at, field_end(at) - at);
      at += field.size();
      row.bare_quote = row.bare_quote || field.find('"') != std::string::npos;
    }
    if (at == text.size() || text[at] == '\n') {
      row.bytes = std::min(at + 1, text.size());
      return row;
    }
  }
}

char find_delimiter(std::string_view text, char usual) {
  char best = usual;
  std::size_t most = 1;
  for (const char delimiter : std::array{usual, '\t', ',', ';'}) {
    const SplitRow header = split_row(text, {.delimiter = delimiter});
    if (header.fault.empty() && header.fields.size() > most) {
      best = delimiter;
      most = header.fields.size();
    }
    // A column's name may have a comma in it, but not a tab.
    if (best == '\t' && most > 1) break;
  }
  return best;
}

/// How well a dialect explains a file.
struct Trial {
  std::size_t bytes_read = 0;
  std::size_t columns = 0;
  std::int64_t rows = 0;
  bool bare_quote = false;
};

Trial try_dialect(std::string_view text, Dialect dialect) {
  Trial trial;
  while (trial.bytes_read < text.size()) {
    const SplitRow row = split_row(text.substr(trial.bytes_read), dialect);
    if (!row.blank()) {
      if (trial.rows++ == 0) trial.columns = row.fields.size();
      if (!row.fits(trial.columns)) break;
    }
    trial.bare_quote = trial.bare_quote || row.bare_quote;
    trial.bytes_read += row.bytes;
  }
  return trial;
}

/// Some programs quote the fields of a TSV file and some do not, so the whole file decides.
bool tsv_is_quoted(std::string_view text) {
  if (text.find('"') == std::string_view::npos) return false;
  const Trial quoted = try_dialect(text, {.delimiter = '\t', .quoting = true});
  const Trial plain = try_dialect(text, {.delimiter = '\t', .quoting = false});
  if (quoted.bytes_read != plain.bytes_read) return quoted.bytes_read > plain.bytes_read;
  // When every line is a whole row, quotes that would join some of them are a coincidence.
  return !quoted.bare_quote && (quoted.rows == plain.rows || plain.columns == 1);
}

class DelimitedReader final : public TextReader {
 public:
  DelimitedReader(const std::filesystem::path& file, std::string text, char usual_delimiter)
      : TextReader(file, std::move(text)) {
    // Excel's way to state the delimiter.
    if (rest().starts_with("sep=") && rest().find('\n') == 5) {
      usual_delimiter = rest()[4];
      advance(6);
    }
    advance(rest().substr(0, rest().find_first_not_of(" \t,;\n")).rfind('\n') + 1);
    dialect_.delimiter = find_delimiter(rest(), usual_delimiter);
    dialect_.quoting = dialect_.delimiter != '\t' || tsv_is_quoted(rest());
    if (const std::optional<SplitRow> header = next_row(header_place_)) columns_ = header->fields;
    // A spreadsheet pads a title with empty fields, and so it looks like a header.
    while (columns_.size() > 1 && trim(columns_.back()).empty()) columns_.pop_back();
  }

  bool next(Record& record) override {
    std::optional<SplitRow> row = next_row(record.place);
    if (!row) return false;
    check_against_header(*row, record.place);
    if (record.columns.empty()) record.columns = columns_;
    record.cells.resize(columns_.size(), {.kind = Cell::Kind::kScalar});
    for (std::size_t i = 0; i < columns_.size(); ++i) record.cells[i].text = std::move(row->fields[i]);
    return true;
  }

 private:
  void check_against_header(const SplitRow& row, const Place& start) const {
    if (!row.fits(columns_.size())) {
      start.fail(
          "the row has {} fields, but the header on line {} has {}: {}; the header must come first, and a "
          "field with {:?} in it needs quotes",
          row.fields.size(), header_place_.line, columns_.size(), excerpt(fmt::format("{}", columns_), 200),
          dialect_.delimiter);
    }
    if (columns_.size() > 1 && row.fields == columns_) start.fail("the header is repeated; remove it");
  }

  std::optional<SplitRow> next_row(Place& start) {
    while (!rest().empty()) {
      start = place();
      SplitRow row = split_row(rest(), dialect_);
      if (!row.fault.empty()) start.fail("{}; write each quote in a quoted field twice", row.fault);
      advance(row.bytes);
      if (!row.blank()) return row;
    }
    return std::nullopt;
  }

  Dialect dialect_;
  Place header_place_;
  std::vector<std::string> columns_;
};

}  // namespace

std::unique_ptr<RecordReader> read_delimited(const std::filesystem::path& file, std::string text,
                                             char usual_delimiter) {
  return std::make_unique<DelimitedReader>(file, std::move(text), usual_delimiter);
}

}  // namespace shardrun::data
