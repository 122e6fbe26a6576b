#include "runtime/data/row_ids.h"

#include <algorithm>

#include "runtime/base/numbers.h"
#include "runtime/base/text.h"

namespace shardrun::data {
namespace {

std::string id_column_of(const Record& record) {
  const auto holds_id = [&](std::size_t i) { return record.cells[i].kind == Cell::Kind::kScalar; };
  for (const char* name : {"id", "idx", "guid", "uid", "uuid", "index"}) {
    for (std::size_t i = 0; i < record.columns.size(); ++i) {
      if (same_name(record.columns[i], name) && holds_id(i)) return record.columns[i];
    }
  }
  for (std::size_t i = 0; i < record.columns.size(); ++i) {
    const std::string& name = record.columns[i];
    const bool like_id = lower_case(name).ends_with("_id") || name.ends_with("Id") || name.ends_with("ID");
    if (like_id && holds_id(i) && !lower_case(name).starts_with("label")) return name;
  }
  return "";
}

}  // namespace

void RowIds::add(const Record& record, bool is_first) {
  if (is_first) column = id_column_of(record);
  if (column.empty()) return;
  const Cell* cell = record.find(column);
  const std::string& value =
      values.emplace_back(cell != nullptr && cell->kind == Cell::Kind::kScalar ? cell->text : "");
  if (value.empty()) return;
  const std::optional<std::int64_t> number = to_number<std::int64_t>(value);
  numbers = numbers && !cell->is_string && number && std::to_string(*number) == value;
}

}  // namespace shardrun::data
