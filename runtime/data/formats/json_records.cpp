#include "runtime/data/formats/json_records.h"

#include <cmath>

#include <nlohmann/json.hpp>

#include "runtime/data/formats/text_file.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kMaxNesting = 100;

/// Also 7.0, which is how a data frame writes the integers of a column that has gaps.
bool is_whole(const Json& value) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number == std::trunc(number) && std::abs(number) < 1e18;
}

Cell to_cell(Json& value) {
  if (value.is_null()) return {};
  if (value.is_string())
    return {.kind = Cell::Kind::kScalar, .text = std::move(value.get_ref<std::string&>())};
  if (value.is_primitive()) return {.kind = Cell::Kind::kScalar, .text = value.dump()};
  if (value.is_object()) return {.kind = Cell::Kind::kOther, .text = excerpt(value.dump())};
  const auto odd = std::find_if_not(value.begin(), value.end(), is_whole);
  if (odd != value.end()) return {.kind = Cell::Kind::kOther, .text = "a list with " + excerpt(odd->dump())};
  return {.kind = Cell::Kind::kIntegers, .integers = value.get<std::vector<std::int64_t>>()};
}

class JsonReader final : public TextReader {
 public:
  JsonReader(const std::filesystem::path& file, std::string text)
      : TextReader(file, std::move(text)), in_array_(take('[')) {}

  bool next(Record& record) override {
    take(',');
    if (in_array_ && take(']')) in_array_ = false;
    skip_space();
    if (rest().empty() && in_array_) place().fail("the file ends before its closing ']'; is it cut short?");
    if (rest().empty()) return false;
    record.place = place();
    Json object = parse_object();
    record.columns.clear();
    record.cells.clear();
    for (auto& [key, value] : object.get_ref<Json::object_t&>()) {
      record.columns.push_back(key);
      record.cells.push_back(to_cell(value));
    }
    return true;
  }

 private:
  void skip_space() { advance(rest().find_first_not_of(" \t\n")); }

  bool take(char c) {
    skip_space();
    if (!rest().starts_with(c)) return false;
    advance(1);
    return true;
  }

  /// Finds the end of the object at the start of rest(); the parser judges what is in it.
  std::size_t object_bytes() const {
    const std::string_view text = rest();
    int depth = 0;
    bool in_string = false;
    for (std::size_t at = 0; at < text.size(); ++at) {
      const char c = text[at];
      if (c == '"') {
        in_string = !in_string;
      } else if (in_string) {
        if (c == '\n') return at;
        if (c == '\\') ++at;
      } else if (c == '{' || c == '[') {
        if (++depth > kMaxNesting) place().fail("the row is nested more than {} deep", kMaxNesting);
      } else if ((c == '}' || c == ']') && --depth == 0) {
        return at + 1;
      }
    }
    return text.size();
  }

  Json parse_object() {
    if (!rest().starts_with('{')) {
      place().fail("found {:?}; each row must be a JSON object, such as {{\"text\": \"...\"}}",
                   excerpt(rest().substr(0, rest().find('\n'))));
    }
    const std::string_view source = rest().substr(0, object_bytes());
    try {
      Json object = Json::parse(source);
      advance(source.size());
      return object;
    } catch (const Json::exception& error) {
      // The library's own position counts from the start of the row.
      std::string_view cause = error.what();
      if (const std::size_t dash = cause.find(" - "); dash != std::string_view::npos)
        cause.remove_prefix(dash + 3);
      place().fail("the row is not valid JSON: {}", excerpt(cause, 160));
    }
  }

  bool in_array_;
};

}  // namespace

std::unique_ptr<RecordReader> read_json_records(const std::filesystem::path& file, std::string text) {
  return std::make_unique<JsonReader>(file, std::move(text));
}

}  // namespace shardrun::data
