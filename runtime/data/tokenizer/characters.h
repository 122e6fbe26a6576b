#pragma once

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

}  // namespace shardrun::data
