#include <fmt/ranges.h>

#include "runtime/data/formats/fields.h"
#include "runtime/data/formats/readers.h"
#include "runtime/data/limits.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

constexpr std::int64_t kRowsPerReport = 4096;
/// After this many, a last row that is cut short does not count.
constexpr std::int64_t kRowsThatShowSpaces = 10;

/// How well a dialect explains a file.
struct Trial {
  std::size_t bytes_read = 0;
  std::size_t columns = 0;
  std::int64_t rows = 0;
  bool bare_quote = false;
  bool any_quote = false;
};

Trial try_tabs(const std::filesystem::path& file, std::size_t offset, bool quoting,
               const Progress& progress) {
  const std::string what = "checking the quotes of " + file.filename().string();
  TextStream text(file, {});
  text.advance(offset);
  Trial trial;
  while (text.has_text()) {
    const SplitRow row = split_row(text.rest(), {.delimiter = '\t', .quoting = quoting});
    if (row.bytes == text.rest().size() && row.bytes <= kMaxRowBytes && text.read_more()) continue;
    trial.any_quote = trial.any_quote || text.rest().substr(0, row.bytes).find('"') != std::string_view::npos;
    if (!row.blank()) {
      if (trial.rows++ == 0) trial.columns = row.fields.size();
      if (!row.fits(trial.columns) || row.bytes > kMaxRowBytes) return trial;
      if (trial.rows % kRowsPerReport == 0) progress(what, text.bytes_read(), 0);
    }
    trial.bare_quote = trial.bare_quote || row.bare_quote;
    trial.bytes_read += row.bytes;
    text.advance(row.bytes);
  }
  return trial;
}

/// Some programs quote the fields of a TSV file and some do not, so the whole file decides.
bool tsv_is_quoted(const std::filesystem::path& file, std::size_t offset, const Progress& progress) {
  const Trial plain = try_tabs(file, offset, false, progress);
  if (!plain.any_quote) return false;
  const Trial quoted = try_tabs(file, offset, true, progress);
  if (quoted.bytes_read != plain.bytes_read) return quoted.bytes_read > plain.bytes_read;
  // When every line is a whole row, quotes that would join some of them are a coincidence.
  return !quoted.bare_quote && (quoted.rows == plain.rows || plain.columns == 1);
}

/// As people type a table: "1, a text, a label". `text` is its start, and may end inside a row.
bool is_spaced(std::string_view text, Dialect dialect) {
  std::int64_t rows = 0;
  while (!text.empty()) {
    const SplitRow row = split_row(text, dialect);
    text.remove_prefix(row.bytes);
    if (row.blank() || (text.empty() && rows >= kRowsThatShowSpaces)) continue;
    if (!row.spaced || row.fields.size() < 2) return false;
    dialect.spaced = true;
    ++rows;
  }
  return rows > 1;
}

class DelimitedReader final : public RecordReader {
 public:
  DelimitedReader(TextStream text, Dialect dialect, const ReadOptions& options)
      : text_(std::move(text)), dialect_(dialect) {
    if (const std::optional<SplitRow> header = next_row(header_place_)) columns_ = header->fields;
    while (columns_.size() > 1 && trim(columns_.back()).empty()) columns_.pop_back();
    if (is_row_of_data(columns_, rows_ahead(), options)) {
      header_place_.fail(
          "the table has no header: its first row, {}, is like the others. Add a first line that names the "
          "columns, such as text{}label. If that row is the header, name its column of text in "
          "text_column_names",
          excerpt(fmt::format("{}", columns_), 200), dialect_.delimiter);
    }
  }

  bool next(Record& record) override {
    std::optional<SplitRow> row = next_row(record.place);
    if (!row) return false;
    check_against_header(*row, record.place);
    record.columns = columns_;
    record.cells.assign(columns_.size(), {.kind = Cell::Kind::kScalar});
    for (std::size_t i = 0; i < columns_.size(); ++i) record.cells[i].text = std::move(row->fields[i]);
    return true;
  }

  std::int64_t bytes_read() const override { return text_.bytes_read(); }

 private:
  /// The well-formed rows in the part of the file that has been read so far.
  std::vector<Fields> rows_ahead() const {
    std::vector<Fields> rows;
    for (std::string_view text = text_.rest(); !text.empty();) {
      SplitRow row = split_row(text, dialect_);
      text.remove_prefix(row.bytes);
      if (!row.blank() && row.fits(columns_.size()) && row.fields != columns_)
        rows.push_back(std::move(row.fields));
    }
    return rows;
  }

  void check_against_header(const SplitRow& row, const Place& start) const {
    if (!row.fits(columns_.size())) {
      start.fail(
          "the row has {} field{}, but the header on line {} has {}: {}; a field with {:?} in it needs "
          "quotes, and a header under a title is found by label_column_name or text_column_names",
          row.fields.size(), row.fields.size() == 1 ? "" : "s", header_place_.line, columns_.size(),
          excerpt(fmt::format("{}", columns_), 200), dialect_.delimiter);
    }
    // A file that was joined to another keeps its byte order mark.
    const bool marked = row.fields[0].starts_with("\xef\xbb\xbf");
    if (columns_.size() > 1 && std::string_view(row.fields[0]).substr(marked ? 3 : 0) == columns_[0] &&
        std::equal(columns_.begin() + 1, columns_.end(), row.fields.begin() + 1)) {
      start.fail("the header is repeated; remove it");
    }
  }

  std::optional<SplitRow> next_row(Place& start) {
    while (text_.has_text()) {
      start = text_.place();
      SplitRow row = split_row(text_.rest(), dialect_);
      if (row.bytes == text_.rest().size() && text_.read_more_of_row()) continue;
      if (!row.fault.empty()) start.fail("{}", row.fault);
      text_.advance(row.bytes);
      if (!row.blank()) return row;
    }
    return std::nullopt;
  }

  TextStream text_;
  Dialect dialect_;
  Place header_place_;
  std::vector<std::string> columns_;
};

}  // namespace

std::unique_ptr<RecordReader> read_delimited(TextStream text, const TableStart& start,
                                             const ReadOptions& options) {
  text.advance(start.offset);
  const Place header = text.place();
  if (!start.title.empty()) {
    options.notify(
        fmt::format("{}: this is the header; the lines above it, from {:?}, are skipped as a title",
                    header.text(), start.title));
  }
  const bool quoting = start.delimiter != '\t' || tsv_is_quoted(*header.file, start.offset, options.progress);
  Dialect dialect{start.delimiter, quoting};
  dialect.spaced = is_spaced(text.rest(), dialect);
  if (dialect.spaced) {
    options.notify(fmt::format("{}: the space after each {:?} is not taken as text", header.file->string(),
                               start.delimiter));
  }
  // The job's names have led to a header under a title, so they cannot vouch for it too.
  ReadOptions header_options = options;
  if (!start.title.empty()) header_options.text_columns.clear();
  return std::make_unique<DelimitedReader>(std::move(text), dialect, header_options);
}

}  // namespace shardrun::data
