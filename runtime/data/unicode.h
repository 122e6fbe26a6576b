#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace shardrun::data {

/// The position of the first byte that is not part of a valid character, or npos.
std::size_t find_invalid_utf8(std::string_view text);

/// The character at `at`, which it moves past. A byte that is not UTF-8 gives U+FFFD.
char32_t next_character(std::string_view text, std::size_t& at);
/// The character that ends at `at`, which it moves to that character's start.
char32_t previous_character(std::string_view text, std::size_t& at);
void append(std::string& text, char32_t c);

/// Unicode's White_Space, which includes the no-break space.
bool is_space(char32_t c);
std::string_view trim_start(std::string_view text);
std::string_view trim_end(std::string_view text);
inline std::string_view trim(std::string_view text) { return trim_end(trim_start(text)); }

/// Equal for texts that differ only in letter case, or in how Unicode spells their characters.
std::string folded(const std::string& text);

/// Counts words, up to a dozen. Three characters of Chinese or Japanese count as one.
int count_words(std::string_view text);
/// With a full stop, a question mark or an exclamation mark.
bool ends_as_sentence(std::string_view text);
/// Too long for a name: four words, or three that end as a sentence does.
bool is_sentence(std::string_view text);

/// The start of a text, for a message.
std::string excerpt(std::string_view text, std::size_t characters = 60);

}  // namespace shardrun::data
