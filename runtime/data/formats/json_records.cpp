#include <algorithm>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "runtime/base/input_limits.h"
#include "runtime/data/formats/readers.h"
#include "runtime/data/limits.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using Json = nlohmann::json;
using Kind = Cell::Kind;

/// Takes the parser's events straight to a record's cells. A document would take many times the row's memory.
class CellBuilder {
 public:
  /// `depth` is 0 before a row's object, and 1 inside it.
  CellBuilder(Record& record, int depth) : record_(record), depth_(depth) {}

  bool null() { return depth_ == 1 || spoil("null"); }
  bool boolean(bool value) { return depth_ == 1 ? scalar(value ? "true" : "false") : number(value ? 1 : 0); }
  bool number_integer(std::int64_t value) { return number(value); }
  bool number_unsigned(std::uint64_t value) { return number(value); }
  bool number_float(double value, const std::string& spelling) {
    return depth_ == 1 ? scalar(spelling) : number(value);
  }
  bool string(std::string& value) { return scalar(std::move(value), /*is_string=*/true); }
  bool binary(Json::binary_t& /*value*/) { return false; }

  bool start_object(std::size_t /*size*/) {
    if (depth_ == 1) cell() = {.kind = Kind::kOther, .text = "an object"};
    if (depth_ > 1) spoil("an object");
    return ++depth_ <= kMaxNesting + 1;
  }

  bool key(std::string& name) {
    if (depth_ == 3 && cell().text == Cell::kObjects) {
      has_speaker_ = has_speaker_ || name == "role" || name == "from";
      has_content_ = has_content_ || name == "content" || name == "value";
      if (has_speaker_ && has_content_) cell().text = Cell::kMessages;
    }
    if (depth_ > 1) return true;
    has_speaker_ = has_content_ = false;
    record_.columns.push_back(std::move(name));
    record_.cells.emplace_back();
    if (record_.cells.size() > kMaxColumns)
      fault = fmt::format("has more than {} keys, the limit", kMaxColumns);
    return fault.empty();
  }

  bool end_object() { return --depth_ >= 0; }

  bool start_array(std::size_t /*size*/) {
    if (depth_ == 1) cell().kind = Kind::kNumbers;
    if (depth_ == 2) vector_start_ = cell().numbers.size();
    if (depth_ > 2) spoil("three levels of lists");
    return ++depth_ <= kMaxNesting + 1;
  }

  bool end_array() {
    if (--depth_ == 2) cell().end_vector(vector_start_);
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/, const Json::exception& error) {
    // The library's own position counts from the start of the row.
    std::string_view cause = error.what();
    if (const std::size_t dash = cause.find(" - "); dash != std::string_view::npos)
      cause.remove_prefix(dash + 3);
    fault = "is not valid JSON: " + excerpt(cause, 160);
    return false;
  }

  std::string fault;

 private:
  Cell& cell() { return record_.cells.back(); }

  bool spoil(std::string_view item) {
    cell().spoil_list(item);
    return true;
  }

  bool scalar(std::string text, bool is_string = false) {
    if (depth_ > 1) return cell().kind != Kind::kNumbers || spoil(fmt::format("{:?}", excerpt(text)));
    cell() = {.kind = Kind::kScalar, .text = std::move(text), .is_string = is_string};
    return true;
  }

  template <typename Number>
  bool number(Number value) {
    if (depth_ == 1) return scalar(fmt::to_string(value));
    if (depth_ == 2 && cell().width > 0) spoil("both numbers and lists");
    if (cell().kind != Kind::kNumbers) return true;
    cell().numbers.push_back(static_cast<double>(value));
    if (++numbers_ > kMaxRowNumbers)
      fault = fmt::format("has more than {} numbers, the limit", kMaxRowNumbers);
    return fault.empty();
  }

  Record& record_;
  int depth_;
  std::size_t vector_start_ = 0;
  std::size_t numbers_ = 0;
  /// Of the objects in the cell's list.
  bool has_speaker_ = false;
  bool has_content_ = false;
};

/// Python writes NaN and Infinity, which are not JSON, and a data frame's gaps are NaN.
std::string with_nulls(std::string_view source) {
  std::string result;
  bool in_string = false;
  while (!source.empty()) {
    std::size_t length = in_string && source[0] == '\\' ? 2 : 1;
    std::string_view item = source.substr(0, length);
    if (item == "\"") in_string = !in_string;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (in_string || !source.starts_with(word)) continue;
      length = word.size();
      item = "null";
    }
    result += item;
    source.remove_prefix(std::min(length, source.size()));
  }
  return result;
}

/// Gives each cell of kind kOther its part of `object`, which is valid JSON.
void keep_json(std::string_view object, std::vector<Cell>& cells) {
  if (std::ranges::count(cells, Kind::kOther, &Cell::kind) == 0) return;
  std::size_t column = 0;
  for (std::size_t at = 1; at < object.size(); ++at) {
    if (object[at] == ',') ++column;
    if (object[at] == '"') {
      ++at;
      while (object[at] != '"') at += object[at] == '\\' ? 2 : 1;
    } else if (object[at] == '[' || object[at] == '{') {
      const std::string_view value = object.substr(at, json_extent(object.substr(at)).bytes);
      if (cells[column].kind == Kind::kOther) cells[column].json = value;
      at += value.size() - 1;
    }
  }
}

/// Returns the fault, if there is one.
std::string parse_row(std::string_view source, Record& record) {
  record = {.place = record.place};
  CellBuilder builder(record, 0);
  if (!Json::sax_parse(source, &builder)) return builder.fault.empty() ? "is nested too deep" : builder.fault;
  keep_json(source, record.cells);
  return "";
}

bool has_known_column(const Record& record, const ReadOptions& options) {
  return std::ranges::any_of(record.columns, [&](const std::string& name) {
    return among(options.usual_columns, name) || among(options.named_columns, name);
  });
}

/// A list of objects, in an object that may be a wrapper.
struct RowList {
  std::string key;
  /// Of its '['.
  std::size_t offset = 0;
  std::size_t bytes = 0;
  /// Its first object has a column of a usual name, or one that the job names.
  bool known = false;
  int depth = 0;

  std::pair<bool, int> rank() const { return {known, -depth}; }
};

/// In a valid object, and in the objects under its keys. Lists of messages are left out.
std::vector<RowList> find_row_lists(std::string_view object, const ReadOptions& options) {
  std::vector<RowList> lists;
  std::string_view last_string;
  int depth = 0;
  for (std::size_t at = 0; at < object.size() && lists.size() < kMaxColumns; ++at) {
    if (object[at] == '{') ++depth;
    if (object[at] == '}') --depth;
    if (object[at] == '"') {
      const std::size_t start = ++at;
      while (at < object.size() && object[at] != '"') at += object[at] == '\\' ? 2 : 1;
      last_string = object.substr(start, at - start);
    } else if (object[at] == '[') {
      const std::string_view list = object.substr(at, json_extent(object.substr(at)).bytes);
      if (const std::string_view items = trim_start(list.substr(1)); items.starts_with('{')) {
        const std::string first = with_nulls(items.substr(0, json_extent(items).bytes));
        Record row;
        parse_row(first, row);
        if (parse_cell('[' + first + ']').text != Cell::kMessages) {
          lists.push_back({std::string(last_string), at, list.size(), has_known_column(row, options), depth});
        }
      }
      at += list.size() - 1;
    }
  }
  return lists;
}

/// No wrapper has a label, a completion, ids, words, a translation or messages of its own.
bool is_surely_row(const Record& outer) {
  for (std::size_t i = 0; i < outer.cells.size(); ++i) {
    const Cell& cell = outer.cells[i];
    const bool has_answer =
        cell.kind == Cell::Kind::kScalar && among({"label", "completion"}, outer.columns[i]);
    const bool has_words = among({"tokens", "words"}, outer.columns[i]) && cell.json.starts_with('[') &&
                           trim_start(std::string_view(cell.json).substr(1)).starts_with('"');
    if (has_words || (outer.columns[i] == "translation" && cell.json.starts_with('{'))) return true;
    if (has_answer || outer.columns[i] == "input_ids" || cell.text == Cell::kMessages) return true;
  }
  return false;
}

/// As a data frame is saved by default, or a dictionary of lists.
bool holds_columns(const Record& outer) {
  return std::ranges::count(outer.cells, Kind::kScalar, &Cell::kind) == 0 &&
         std::ranges::count(outer.cells, Kind::kOther, &Cell::kind) > 0;
}

class JsonReader final : public RecordReader {
 public:
  JsonReader(TextStream text, const ReadOptions& options) : text_(std::move(text)), in_array_(take('[')) {
    if (!in_array_ && text_.has_text()) unwrap(options);
  }

  bool next(Record& record) override {
    take(',');
    if (in_array_ && take(']')) in_array_ = false;
    if (wrapped_ && !in_array_) return false;
    skip_space();
    record = {.place = text_.place()};
    if (!text_.has_text()) {
      if (in_array_) record.place.fail("the file ends before its closing ']'; is it cut short?");
      return false;
    }
    text_.advance(parse_object(record));
    return true;
  }

  std::int64_t bytes_read() const override { return text_.bytes_read(); }

 private:
  /// Returns its length, and does not advance.
  std::size_t parse_object(Record& record) {
    const std::string_view source = object_text();
    if (!parse_row(source, record).empty()) {
      const std::string fault = parse_row(with_nulls(source), record);
      if (!fault.empty()) record.place.fail("the row {}", fault);
    }
    return source.size();
  }

  /// Goes into the list of rows, if the file is one object that holds such a list and is no row itself.
  void unwrap(const ReadOptions& options) {
    Record outer{.place = text_.place()};
    const std::size_t length = parse_object(outer);
    if (is_surely_row(outer) || std::ranges::count(outer.cells, Kind::kOther, &Cell::kind) == 0) return;
    do {
      if (!trim_start(text_.rest().substr(length)).empty()) return;
    } while (text_.read_more_of_row());
    std::vector<RowList> lists = find_row_lists(text_.rest().substr(0, length), options);
    if (lists.empty()) {
      if (!holds_columns(outer)) return;
      outer.place.fail(
          "the file is one object with lists or objects under the keys {}, and no list of rows; save an "
          "object for each row, as pandas does with orient=\"records\"",
          excerpt(fmt::format("{}", outer.columns), 200));
    }
    const RowList best = std::ranges::max(lists, {}, &RowList::rank);
    // A row may have a short list of its own, such as its authors.
    if (has_known_column(outer, options) && !best.known && 2 * best.bytes < length) return;
    std::vector<std::string> keys;
    for (const RowList& list : lists) {
      if (list.rank() == best.rank()) keys.push_back(list.key);
    }
    if (keys.size() > 1) {
      outer.place.fail("the file has lists of rows under the keys {}; save each in a file of its own",
                       excerpt(fmt::format("{}", keys), 200));
    }
    text_.advance(best.offset + 1);
    in_array_ = wrapped_ = true;
  }

  /// Skips white space, and the byte order marks of files that were joined.
  void skip_space() {
    while (text_.has_text()) {
      text_.advance(text_.rest().find_first_not_of(" \t\n"));
      if (text_.rest().starts_with("\xef\xbb\xbf")) {
        text_.advance(3);
      } else if (!text_.rest().empty()) {
        return;
      }
    }
  }

  bool take(char c) {
    skip_space();
    if (!text_.rest().starts_with(c)) return false;
    text_.advance(1);
    return true;
  }

  std::string_view object_text() {
    if (!text_.rest().starts_with('{')) {
      text_.place().fail("found {:?}; each row must be a JSON object, such as {{\"text\": \"...\"}}",
                         excerpt(text_.rest().substr(0, text_.rest().find('\n'))));
    }
    JsonExtent extent = json_extent(text_.rest());
    while (extent.bytes == std::string_view::npos && text_.read_more_of_row())
      extent = json_extent(text_.rest());
    if (extent.too_deep) text_.place().fail("the row is nested more than {} deep", kMaxNesting);
    return text_.rest().substr(0, extent.bytes);
  }

  TextStream text_;
  bool in_array_;
  bool wrapped_ = false;
};

}  // namespace

std::unique_ptr<RecordReader> read_json_records(TextStream text, const ReadOptions& options) {
  return std::make_unique<JsonReader>(std::move(text), options);
}

Cell parse_cell(std::string_view text) {
  Record record{.cells = {Cell()}};
  CellBuilder builder(record, 1);
  if (!Json::sax_parse(text, &builder)) return {};
  if (record.cells[0].kind == Kind::kOther) record.cells[0].json = text;
  return std::move(record.cells[0]);
}

}  // namespace shardrun::data
