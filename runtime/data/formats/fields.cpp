#include "runtime/data/formats/fields.h"

#include <algorithm>

#include <fmt/format.h>

#include "runtime/data/limits.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

constexpr std::string_view kAdvice = "; write each quote in a quoted field twice";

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

}  // namespace

std::size_t SplitRow::filled() const {
  return std::ranges::count_if(fields, [](const std::string& field) { return !trim_start(field).empty(); });
}

bool SplitRow::fits(std::size_t columns) const {
  return fault.empty() && fields.size() >= columns &&
         std::all_of(fields.begin() + columns, fields.end(), [](const auto& field) { return field.empty(); });
}

SplitRow split_row(std::string_view text, Dialect dialect) {
  const auto field_end = [&](std::size_t from) -> std::size_t {
    const auto ends = [&](char c) { return c == dialect.delimiter || c == '\n'; };
    return std::find_if(text.begin() + from, text.end(), ends) - text.begin();
  };
  SplitRow row;
  for (std::size_t at = 0;; ++at) {
    std::string& field = row.fields.emplace_back();
    const bool after_space = at > 0 && text.substr(at).starts_with(' ');
    row.spaced =
        row.spaced && (at == 0 || after_space || (dialect.spaced && text.substr(at).starts_with('"')));
    if (dialect.spaced && after_space) ++at;
    const std::size_t first = std::min(text.find_first_not_of(' ', at), text.size());
    if (dialect.quoting && text.substr(first).starts_with('"')) {
      const std::size_t closed = unquote(text, first, field);
      at = field_end(std::min(closed, text.size()));
      if (closed == std::string_view::npos) {
        row.fault = fmt::format("a field's opening quote is never closed{}", kAdvice);
      } else if (!trim(text.substr(closed, at - closed)).empty()) {
        row.fault = fmt::format("a quoted field goes on after its closing quote{}", kAdvice);
      }
    } else {
      field = text.substr(at, field_end(at) - at);
      at += field.size();
      row.bare_quote = row.bare_quote || field.find('"') != std::string::npos;
    }
    const bool too_wide = row.fields.size() > kMaxColumns;
    if (too_wide) row.fault = fmt::format("the row has more than {} fields, the limit", kMaxColumns);
    if (too_wide || at == text.size() || text[at] == '\n') {
      row.bytes = std::min(at + 1, text.size());
      return row;
    }
  }
}

}  // namespace shardrun::data
