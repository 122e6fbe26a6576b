#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

namespace shardrun::data {

struct Match {
  std::size_t begin = 0;
  std::size_t end = 0;
};

/// The first match that starts at or after `from`; never an empty one.
using Pattern = std::function<std::optional<Match>(std::string_view text, std::size_t from)>;

Pattern regex_pattern(std::string_view expression);
/// Matches one character at a time.
Pattern character_pattern(bool (*matches)(char32_t));
/// {"String": ...} or {"Regex": ...}.
Pattern make_pattern(const nlohmann::json& spec);

}  // namespace shardrun::data
