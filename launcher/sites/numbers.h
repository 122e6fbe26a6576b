#pragma once

#include <charconv>
#include <optional>
#include <string_view>

namespace shardrun::launcher {

/// Digits that fill the whole text, and fit an int.
inline std::optional<int> parse_count(std::string_view text) {
  int value = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.begin(), end, value);
  if (error != std::errc() || stop != end || text.starts_with('-')) return std::nullopt;
  return value;
}

}  // namespace shardrun::launcher
