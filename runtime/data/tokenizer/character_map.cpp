#include "runtime/data/tokenizer/character_map.h"

#include <cstring>

#include <absl/strings/escaping.h>
#include <utf8proc.h>

#include "runtime/base/error.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

constexpr std::size_t kShortGraphemeBytes = 5;
constexpr std::uint32_t kTopBit = 1U << 31;

// The fields of a unit of the trie.
bool has_leaf(std::uint32_t unit) { return (unit & 0x100) != 0; }
std::uint32_t label(std::uint32_t unit) { return unit & (kTopBit | 0xff); }
std::uint32_t offset(std::uint32_t unit) { return (unit >> 10) << ((unit & 0x200) != 0 ? 8 : 0); }

[[noreturn]] void refuse() { throw InputError("its precompiled_charsmap is damaged; save it again"); }

std::size_t grapheme_end(std::string_view text, std::size_t at) {
  utf8proc_int32_t state = 0;
  char32_t last = next_character(text, at);
  for (std::size_t end = at; at < text.size(); at = end) {
    const char32_t next = next_character(text, end);
    const bool plain = (last | next) < 0x80 && last != '\r';
    if (plain || utf8proc_grapheme_break_stateful(last, next, &state)) break;
    last = next;
  }
  return at;
}

}  // namespace

CharacterMap::CharacterMap(std::string_view base64) {
  std::string bytes;
  std::uint32_t trie_bytes = 0;
  if (!absl::Base64Unescape(base64, &bytes) || bytes.size() < sizeof trie_bytes) refuse();
  std::memcpy(&trie_bytes, bytes.data(), sizeof trie_bytes);
  bytes.erase(0, sizeof trie_bytes);
  if (trie_bytes == 0 || trie_bytes % sizeof(std::uint32_t) != 0 || trie_bytes > bytes.size()) refuse();
  units_.resize(trie_bytes / sizeof(std::uint32_t));
  std::memcpy(units_.data(), bytes.data(), trie_bytes);
  replacements_ = bytes.substr(trie_bytes);
  if (find_invalid_utf8(replacements_) != std::string_view::npos) refuse();
}

std::optional<std::string_view> CharacterMap::find(std::string_view text) const {
  std::uint32_t node = offset(units_[0]);
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    node ^= byte;
    if (byte == 0 || node >= units_.size() || label(units_[node]) != byte) break;
    const std::uint32_t unit = units_[node];
    node ^= offset(unit);
    if (!has_leaf(unit)) continue;
    if (node >= units_.size()) refuse();
    const std::size_t start = units_[node] & ~kTopBit;
    if (start >= replacements_.size() || (replacements_[start] & 0xc0) == 0x80) refuse();
    return &replacements_[start];
  }
  return std::nullopt;
}

void CharacterMap::append_grapheme(std::string_view grapheme, std::string& out) const {
  if (const auto whole = grapheme.size() <= kShortGraphemeBytes ? find(grapheme) : std::nullopt) {
    out += *whole;
    return;
  }
  for (std::size_t begin = 0, end = 0; begin < grapheme.size(); begin = end) {
    next_character(grapheme, end);
    const std::string_view character = grapheme.substr(begin, end - begin);
    out += grapheme.size() == 1 ? character : find(character).value_or(character);
  }
}

void CharacterMap::operator()(std::string& text) const {
  std::string result;
  result.reserve(text.size());
  for (std::size_t begin = 0, end = 0; begin < text.size(); begin = end) {
    end = grapheme_end(text, begin);
    append_grapheme(std::string_view(text).substr(begin, end - begin), result);
  }
  text.swap(result);
}

}  // namespace shardrun::data
