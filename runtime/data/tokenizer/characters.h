#pragma once

#include <optional>
#include <string>
#include <string_view>

/// Characters as the `tokenizers` library classes them.
namespace shardrun::data {

/// Controls other than tab and line ends, format characters, and those for private use.
bool is_control(char32_t c);
/// Also ASCII's symbols, such as $ and ^.
bool is_punctuation(char32_t c);
bool is_nonspacing_mark(char32_t c);
bool is_mark(char32_t c);
bool is_numeric(char32_t c);
/// What \w matches.
bool is_word_character(char32_t c);
bool is_chinese(char32_t c);

/// The bytes that a token of a byte-level vocabulary spells. Unset if a character of it stands for no byte.
std::optional<std::string> bytes_of_letters(std::string_view token);

}  // namespace shardrun::data
