#include "runtime/data/tokenizer/characters.h"

#include <algorithm>
#include <span>
#include <unordered_map>

#include <utf8proc.h>

#include "runtime/data/tokenizer/stages.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

struct Range {
  char32_t first;
  char32_t last;
};

bool within(std::span<const Range> sorted, char32_t c) {
  const auto range = std::ranges::lower_bound(sorted, c, {}, &Range::last);
  return range != sorted.end() && range->first <= c;
}

bool in_categories(char32_t c, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(c);
  return category >= first && category <= last;
}

/// For BERT's rules `tokenizers` has the tables of Unicode 8. All the marks, punctuation and format
/// characters in these ranges came later, so it takes them for letters.
bool is_too_new(char32_t c) {
  static constexpr Range kRanges[] = {
      {0x61d, 0x61d},     {0x7fd, 0x7fd},     {0x890, 0x8e2},     {0x9fd, 0x9fe},     {0xa76, 0xa76},
      {0xafa, 0xaff},     {0xb55, 0xb55},     {0xc04, 0xc3c},     {0xc77, 0xc77},     {0xc84, 0xc84},
      {0xd00, 0xd00},     {0xd3b, 0xd3c},     {0xd81, 0xd81},     {0xeba, 0xeba},     {0xece, 0xece},
      {0x180f, 0x1886},   {0x1abf, 0x1aeb},   {0x1b4e, 0x1b4f},   {0x1b7d, 0x1b7f},   {0x1df6, 0x1dfb},
      {0x2e43, 0x2e5d},   {0xa82c, 0xa82c},   {0xa8c5, 0xa8c5},   {0xa8ff, 0xa8ff},   {0xa9bd, 0xa9bd},
      {0x10d24, 0x10f89}, {0x11070, 0x11074}, {0x110c2, 0x110cd}, {0x111c9, 0x111c9}, {0x111cf, 0x111cf},
      {0x1123e, 0x11241}, {0x1133b, 0x1133b}, {0x113bb, 0x1145e}, {0x11660, 0x1166c}, {0x116b9, 0x116b9},
      {0x1182f, 0x11fff}, {0x12ff1, 0x1612f}, {0x16d6d, 0x16f4f}, {0x16fe2, 0x16fe4}, {0x1cf00, 0x1cf46},
      {0x1e000, 0x1e6f5}, {0x1e944, 0x1e95f}};
  return within(kRanges, c);
}

}  // namespace

bool is_control(char32_t c) {
  if (c < 0x80) return (c < ' ' && c != '\t' && c != '\n' && c != '\r') || c == 0x7f;
  return in_categories(c, UTF8PROC_CATEGORY_CC, UTF8PROC_CATEGORY_CO) && !is_too_new(c);
}

bool is_punctuation(char32_t c) {
  static constexpr Range kAscii[] = {{'!', '/'}, {':', '@'}, {'[', '`'}, {'{', '~'}};
  if (c < 0x80) return within(kAscii, c);
  if (c == 0x166d || c == 0x111c9) return true;  // Their category has changed since.
  return in_categories(c, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PO) && !is_too_new(c);
}

bool is_nonspacing_mark(char32_t c) {
  if (c == 0x1734 || c == 0x1171e) return true;  // Their category has changed since.
  return c >= 0x300 && utf8proc_category(c) == UTF8PROC_CATEGORY_MN && !is_too_new(c);
}

bool is_mark(char32_t c) { return in_categories(c, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME); }

bool is_numeric(char32_t c) { return in_categories(c, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO); }

bool is_word_character(char32_t c) {
  // The joiners, and the letters in circles and squares, whose category is that of symbols.
  static constexpr Range kOthers[] = {
      {0x200c, 0x200d}, {0x24b6, 0x24e9}, {0x1f130, 0x1f149}, {0x1f150, 0x1f169}, {0x1f170, 0x1f189}};
  return in_categories(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
         utf8proc_category(c) == UTF8PROC_CATEGORY_PC || within(kOthers, c);
}

bool is_chinese(char32_t c) {
  static constexpr Range kBlocks[] = {{0x3400, 0x4dbf},   {0x4e00, 0x9fff},   {0xf900, 0xfaff},
                                      {0x20000, 0x2a6df}, {0x2a700, 0x2b81f}, {0x2b920, 0x2ceaf},
                                      {0x2f800, 0x2fa1f}};
  return c >= kBlocks[0].first && within(kBlocks, c);
}

std::optional<std::string> bytes_of_letters(std::string_view token) {
  static const auto kBytes = [] {
    std::unordered_map<char32_t, char> bytes;
    for (const char32_t letter : letters_of_bytes()) bytes.emplace(letter, static_cast<char>(bytes.size()));
    return bytes;
  }();
  std::string bytes;
  for (std::size_t at = 0; at < token.size();) {
    const auto found = kBytes.find(next_character(token, at));
    if (found == kBytes.end()) return std::nullopt;
    bytes += found->second;
  }
  return bytes;
}

}  // namespace shardrun::data
