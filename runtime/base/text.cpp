#include "runtime/base/text.h"

#include <algorithm>
#include <initializer_list>
#include <iterator>
#include <limits>
#include <numeric>
#include <span>

#include <fmt/ranges.h>

namespace shardrun {
namespace {

constexpr std::size_t kLongestWord = 256;

/// Swapping two neighbours is one edit.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  std::vector<std::size_t> above = row;
  std::vector<std::size_t> two_above = row;
  for (std::size_t i = 1; i <= a.size(); ++i) {
    two_above.swap(above);
    above.swap(row);
    row[0] = i;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({above[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1), above[j] + 1, row[j - 1] + 1});
      const bool swapped = i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1];
      if (swapped) row[j] = std::min(row[j], two_above[j - 2] + 1);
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

/// Whether each part of `word` begins a part of `name`, in order, as in "grad_accum" or "epochs".
bool shortens(std::string_view word, std::string_view name) {
  const auto drop_part = [](std::string_view& text) {
    text.remove_prefix(std::min(text.find('_'), text.size() - 1) + 1);
  };
  for (; !word.empty() && !name.empty(); drop_part(name)) {
    if (name.starts_with(word.substr(0, word.find('_')))) drop_part(word);
  }
  return word.empty();
}

std::string in_thousands(std::int64_t number, std::initializer_list<std::string_view> suffixes) {
  auto value = static_cast<double>(number);
  const auto* suffix = suffixes.begin();
  for (; value >= 999.5 && suffix + 1 != suffixes.end(); ++suffix) value /= 1000;
  return value >= 999.5 ? fmt::format("{:.0f}{}", value, *suffix) : fmt::format("{:.3g}{}", value, *suffix);
}

}  // namespace

std::string nearest(std::string_view word, const std::vector<std::string>& candidates) {
  const std::string wanted = lower_case(word.substr(0, kLongestWord));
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

std::optional<std::string> close_match(std::string_view word, const std::vector<std::string>& candidates) {
  if (word.empty() || word.size() > kLongestWord || candidates.empty()) return std::nullopt;
  const std::string wanted = lower_case(word);
  std::string best = nearest(word, candidates);
  const std::size_t length = std::max(word.size(), best.size());
  const std::size_t edits = edit_distance(wanted, lower_case(best));
  if (edits < length && edits <= std::clamp<std::size_t>(length / 4, 1, 3)) return best;
  if (word.size() > 1 && initials(lower_case(best)) == wanted) return best;

  std::vector<std::string> longer;
  std::ranges::copy_if(candidates, std::back_inserter(longer),
                       [&](const std::string& name) { return shortens(wanted, lower_case(name)); });
  if (longer.empty()) return std::nullopt;
  best = nearest(word, longer);
  const bool distinct = 2 * word.size() >= best.size() || (longer.size() == 1 && word.size() > 3);
  return distinct ? std::optional(best) : std::nullopt;
}

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return result;
}

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t") + 1);
}

std::string some_of(const std::vector<std::string>& names, std::size_t most_shown) {
  if (names.size() <= most_shown) return fmt::to_string(fmt::join(names, ", "));
  return fmt::format("{} and {} more", fmt::join(std::span(names).first(most_shown), ", "),
                     names.size() - most_shown);
}

std::string format_bytes(std::int64_t bytes) {
  return in_thousands(bytes, {" B", " kB", " MB", " GB", " TB"});
}

std::string format_count(std::int64_t count) { return in_thousands(count, {"", "k", "M", "B", "T"}); }

}  // namespace shardrun
