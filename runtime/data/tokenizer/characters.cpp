#include "runtime/data/tokenizer/characters.h"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <span>

#include <utf8proc.h>

#include "runtime/base/error.h"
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

}  // namespace

bool is_control(char32_t c) {
  if (c < 0x80) return (c < ' ' && c != '\t' && c != '\n' && c != '\r') || c == 0x7f;
  return in_categories(c, UTF8PROC_CATEGORY_CC, UTF8PROC_CATEGORY_CO);
}

bool is_punctuation(char32_t c) {
  static constexpr Range kAscii[] = {{'!', '/'}, {':', '@'}, {'[', '`'}, {'{', '~'}};
  if (c < 0x80) return within(kAscii, c);
  return in_categories(c, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PO);
}

bool is_nonspacing_mark(char32_t c) { return c >= 0x300 && utf8proc_category(c) == UTF8PROC_CATEGORY_MN; }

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

void append_lower_case(std::string& text, char32_t c) {
  if (c < 0x80) return text.push_back(static_cast<char>(c >= 'A' && c <= 'Z' ? c + ('a' - 'A') : c));
  append(text, utf8proc_tolower(c));
  // Capital I with a dot is the one letter whose lower case is two characters.
  if (c == 0x130) append(text, 0x307);
}

void normalize_unicode(std::string& text, NormalForm form) {
  if (std::ranges::all_of(text, [](char c) { return (c & 0x80) == 0; })) return;
  const int options = UTF8PROC_STABLE | (form.compose ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                      (form.compatibility ? UTF8PROC_COMPAT : 0);
  utf8proc_uint8_t* result = nullptr;
  const utf8proc_ssize_t size = utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                                             text.size(), &result, static_cast<utf8proc_option_t>(options));
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> owner(result, std::free);
  if (size < 0) throw Error("cannot normalise {:?}: {}", excerpt(text), utf8proc_errmsg(size));
  text.assign(reinterpret_cast<const char*>(result), size);
}

}  // namespace shardrun::data
