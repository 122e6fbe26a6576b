#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardrun {

/// The candidate at the least edit distance from `word`, ignoring case; empty if there are none.
std::string nearest(std::string_view word, const std::vector<std::string>& candidates);

/// The candidate that `word` is likely to stand for, as a misspelling, its initials or a shortened form.
std::optional<std::string> close_match(std::string_view word, const std::vector<std::string>& candidates);

/// ASCII letters only.
std::string lower_case(std::string_view text);

/// Without the spaces and tabs at its ends.
std::string_view trimmed(std::string_view text);

/// "a, b, c, d and 9 more".
std::string some_of(const std::vector<std::string>& names, std::size_t most_shown = 4);

/// "1.88 GB": decimal units, three significant digits.
std::string format_bytes(std::int64_t bytes);

/// "66.9M": three significant digits.
std::string format_count(std::int64_t count);

}  // namespace shardrun
