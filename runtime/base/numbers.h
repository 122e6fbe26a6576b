#pragma once

#include <charconv>
#include <optional>
#include <string_view>

namespace shardrun {

/// Unset unless the whole text is a number that the type holds. A space or a plus sign is no part of one.
template <typename Number>
std::optional<Number> to_number(std::string_view text) {
  Number number{};
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && stop == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

}  // namespace shardrun
