#include "runtime/data/formats/records.h"

#include <algorithm>
#include <charconv>

#include <fmt/ranges.h>

#include "runtime/base/text.h"
#include "runtime/data/formats/delimited.h"
#include "runtime/data/formats/json_records.h"
#include "runtime/data/formats/text_file.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

class LineReader final : public TextReader {
 public:
  LineReader(const std::filesystem::path& file, std::string text, bool keep_linebreaks)
      : TextReader(file, std::move(text)), keep_linebreaks_(keep_linebreaks) {}

  bool next(Record& record) override {
    if (rest().empty()) return false;
    const std::size_t end = std::min(rest().find('\n'), rest().size());
    record.place = place();
    record.columns.resize(1, "text");
    record.cells.resize(1, {.kind = Cell::Kind::kScalar});
    record.cells[0].text = rest().substr(0, end + (keep_linebreaks_ ? 1 : 0));
    advance(end + 1);
    return true;
  }

 private:
  bool keep_linebreaks_;
};

}  // namespace

std::string Cell::shown() const {
  if (kind == Kind::kIntegers) return excerpt(fmt::format("[{}]", fmt::join(integers, ", ")));
  return kind == Kind::kScalar ? fmt::format("{:?}", excerpt(text)) : excerpt(text);
}

std::optional<std::vector<std::int64_t>> Cell::as_integers() const {
  if (kind == Kind::kIntegers) return integers;
  std::string_view list = trim(text);
  if (kind != Kind::kScalar || !list.starts_with('[') || !list.ends_with(']')) return std::nullopt;
  std::vector<std::int64_t> values;
  for (list = trim(list.substr(1)); list != "]";) {
    const auto [end, failure] =
        std::from_chars(list.data(), list.data() + list.size(), values.emplace_back());
    if (failure != std::errc{}) return std::nullopt;
    list = trim(list.substr(end - list.data() + (*end == ',' ? 1 : 0)));
  }
  return values;
}

const Cell* Record::find(std::string_view column) const {
  const bool exact = std::ranges::find(columns, column) != columns.end();
  const Cell* found = nullptr;
  for (std::size_t i = 0; i < columns.size(); ++i) {
    if (exact ? columns[i] != column : !same_name(columns[i], column)) continue;
    if (found != nullptr) place.fail("two columns are named {:?}; rename one", column);
    found = &cells[i];
  }
  return found != nullptr && found->kind != Cell::Kind::kNull ? found : nullptr;
}

const Cell& Record::at(std::string_view column) const {
  if (const Cell* cell = find(column)) return *cell;
  if (std::ranges::any_of(columns, [&](const std::string& name) { return same_name(name, column); })) {
    place.fail("{:?} is null; give it a value, or remove the row", column);
  }
  place.fail("the row has no {:?}, only {}; every row of every file needs it", column, columns);
}

bool same_name(std::string_view a, std::string_view b) { return lower_case(trim(a)) == lower_case(trim(b)); }

std::unique_ptr<RecordReader> open_records(const std::filesystem::path& file, bool keep_linebreaks) {
  std::string text = read_text(file);
  const std::string extension = lower_case(file.extension().string());
  if (extension == ".csv") return read_delimited(file, std::move(text), ',');
  if (extension == ".tsv" || extension == ".tab") return read_delimited(file, std::move(text), '\t');
  if (extension == ".json" || extension == ".jsonl" || extension == ".ndjson") {
    return read_json_records(file, std::move(text));
  }
  // Text comes under many names (wiki.train.raw, input), so the rest is told by how it starts.
  const bool json = trim(text).starts_with("{\"") || trim(text).starts_with("[{\"");
  if (json && extension != ".txt") return read_json_records(file, std::move(text));
  return std::make_unique<LineReader>(file, std::move(text), keep_linebreaks);
}

}  // namespace shardrun::data
