#include "runtime/base/text.h"

#include <algorithm>
#include <initializer_list>
#include <limits>
#include <numeric>

#include <fmt/format.h>

namespace shardrun {
namespace {

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

/// "lr" for "learning_rate".
std::string initials(std::string_view name) {
  std::string result;
  for (std::size_t i = 0; i < name.size(); ++i) {
    if (i == 0 || name[i - 1] == '_') result += name[i];
  }
  return result;
}

std::string in_thousands(std::int64_t number, std::initializer_list<std::string_view> suffixes) {
  auto value = static_cast<double>(number);
  const auto* suffix = suffixes.begin();
  for (; value >= 999.5 && suffix + 1 != suffixes.end(); ++suffix) value /= 1000;
  return value >= 999.5 ? fmt::format("{:.0f}{}", value, *suffix) : fmt::format("{:.3g}{}", value, *suffix);
}

}  // namespace

std::string nearest(std::string_view word, const std::vector<std::string>& candidates) {
  const std::string wanted = lower_case(word.substr(0, 256));
  std::string best;
  std::size_t least = std::numeric_limits<std::size_t>::max();
  for (const std::string& candidate : candidates) {
    const std::string name = lower_case(candidate);
    const std::size_t distance = initials(name) == wanted && name != wanted ? 1 : edit_distance(wanted, name);
    if (distance < least) {
      least = distance;
      best = candidate;
    }
  }
  return best;
}

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return result;
}

std::string format_bytes(std::int64_t bytes) {
  return in_thousands(bytes, {" B", " kB", " MB", " GB", " TB"});
}

std::string format_count(std::int64_t count) { return in_thousands(count, {"", "k", "M", "B", "T"}); }

}  // namespace shardrun
