#pragma once

#include <optional>
#include <string_view>

#include "runtime/base/numbers.h"

namespace shardrun::launcher {

/// Digits that fill the whole text, and fit an int.
inline std::optional<int> parse_count(std::string_view text) {
  return text.starts_with('-') ? std::nullopt : to_number<int>(text);
}

}  // namespace shardrun::launcher
