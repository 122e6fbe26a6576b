#include "runtime/data/lists/cells.h"

#include <algorithm>
#include <charconv>

#include <absl/strings/str_split.h>
#include <nlohmann/json.hpp>

#include "runtime/base/input_limits.h"
#include "runtime/base/numbers.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using Items = std::vector<std::string>;

/// 1.0 and true are both "1".
std::string number_as_item(double number) { return fmt::to_string(number + 0.0); }

std::optional<Items> json_items(std::string_view text) {
  if (json_extent(text).too_deep) return std::nullopt;
  const auto list = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!list.is_array()) return std::nullopt;
  Items items;
  for (const nlohmann::json& item : list) {
    if (item.is_null() || item.is_structured()) return std::nullopt;
    items.push_back(item.is_string()    ? item.get<std::string>()
                    : item.is_boolean() ? number_as_item(item.get<bool>() ? 1 : 0)
                                        : number_as_item(item.get<double>()));
  }
  return items;
}

/// Moves past the string that starts `text`, in Python's quotes and escapes.
std::optional<std::string> take_python_string(std::string_view& text) {
  std::string value;
  for (std::size_t at = 1; at + 1 < text.size(); ++at) {
    if (text[at] == text[0]) {
      text.remove_prefix(at + 1);
      return value;
    }
    if (text[at] != '\\') {
      value += text[at];
      continue;
    }
    const char escape = text[++at];
    const std::string_view digits = text.substr(at + 1, escape == 'x'   ? 2
                                                        : escape == 'u' ? 4
                                                        : escape == 'U' ? 8
                                                                        : 0);
    if (digits.empty()) {
      value += escape == 'n' ? '\n' : escape == 't' ? '\t' : escape == 'r' ? '\r' : escape;
      continue;
    }
    std::uint32_t code = 0;
    const auto parsed = std::from_chars(digits.data(), digits.data() + digits.size(), code, 16);
    if (parsed.ptr != digits.data() + digits.size() || code > 0x10ffff) break;
    append(value, code >= 0xd800 && code < 0xe000 ? 0xfffd : code);
    at += digits.size();
  }
  return std::nullopt;
}

/// NumPy leaves the commas out.
std::optional<Items> printed_items(std::string_view list) {
  Items items;
  for (list = trim_start(list.substr(1)); list != "]";
       list = trim_start(list.substr(list.starts_with(',') ? 1 : 0))) {
    if (list.starts_with('\'') || list.starts_with('"')) {
      std::optional<std::string> item = take_python_string(list);
      if (!item) return std::nullopt;
      items.push_back(std::move(*item));
    } else {
      const std::string_view word = list.substr(0, list.find_first_of(", \n]"));
      const std::optional<double> number = word == "True"    ? 1.0
                                           : word == "False" ? 0.0
                                                             : to_number<double>(word);
      if (!number) return std::nullopt;
      items.push_back(number_as_item(*number));
      list.remove_prefix(word.size());
    }
    list = trim_start(list);
  }
  return items;
}

}  // namespace

std::optional<Items> list_items(const Cell* cell) {
  if (cell == nullptr) return std::nullopt;
  if (cell->kind == Cell::Kind::kOther) return json_items(cell->json);
  if (cell->kind == Cell::Kind::kNumbers) {
    if (cell->width > 0) return std::nullopt;
    Items items;
    std::ranges::transform(cell->numbers, std::back_inserter(items), number_as_item);
    return items;
  }
  const std::string_view text = trim(cell->text);
  if (!text.starts_with('[') || !text.ends_with(']')) return std::nullopt;
  std::optional<Items> items = json_items(text);
  return items ? items : printed_items(text);
}

Items items_at(const Record& record, const std::string& column, std::string_view separators) {
  const Cell& cell = record.at(column);
  if (std::optional<Items> items = list_items(&cell)) return std::move(*items);
  const bool broken_list = trim(cell.text).starts_with('[') && trim(cell.text).ends_with(']');
  if (cell.kind != Cell::Kind::kScalar || broken_list) {
    record.place.fail("{:?} is {}; it must be a list of strings or of numbers", column,
                      cell.json.empty() ? cell.shown() : excerpt(cell.json));
  }
  Items items;
  for (const std::string_view item : absl::StrSplit(cell.text, absl::ByAnyChar(separators))) {
    if (!trim(item).empty()) items.emplace_back(trim(item));
  }
  return items;
}

std::string first_column(const Record& record, const Items& names) {
  const auto found =
      std::ranges::find_if(names, [&](const auto& name) { return among(record.columns, name); });
  return found != names.end() ? *found : "";
}

}  // namespace shardrun::data
