#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>

#include <absl/strings/escaping.h>
#include <nlohmann/json.hpp>
#include <utf8proc.h>

#include "runtime/data/tokenizer/characters.h"
#include "runtime/data/tokenizer/pattern.h"
#include "runtime/data/tokenizer/stages.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using Json = nlohmann::json;

/// Replaces each character with what `write` appends for it.
template <typename Write>
Normalizer per_character(Write write) {
  return [write, result = std::string()](std::string& text) mutable {
    result.clear();
    for (std::size_t at = 0; at < text.size();) write(result, next_character(text, at));
    text.swap(result);
  };
}

Normalizer without(bool (*unwanted)(char32_t)) {
  return per_character([unwanted](std::string& out, char32_t c) {
    if (!unwanted(c)) append(out, c);
  });
}

void append_lower_case(std::string& text, char32_t c) {
  if (c < 0x80) return text.push_back(static_cast<char>(c >= 'A' && c <= 'Z' ? c + ('a' - 'A') : c));
  append(text, utf8proc_tolower(c));
  // Capital I with a dot is the one letter whose lower case is two characters.
  if (c == 0x130) append(text, 0x307);
}

/// `name` is NFC, NFD, NFKC or NFKD.
Normalizer normal_form(std::string_view name) {
  const int options = UTF8PROC_STABLE | (name.ends_with('C') ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                      (name[2] == 'K' ? UTF8PROC_COMPAT : 0);
  return [options](std::string& text) {
    if (std::ranges::all_of(text, [](char c) { return (c & 0x80) == 0; })) return;
    utf8proc_uint8_t* result = nullptr;
    const utf8proc_ssize_t size = utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                                               text.size(), &result, static_cast<utf8proc_option_t>(options));
    const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> owner(result, std::free);
    if (size < 0) throw Error("cannot normalise {:?}: {}", excerpt(text), utf8proc_errmsg(size));
    text.assign(reinterpret_cast<const char*>(result), size);
  };
}

Normalizer in_sequence(std::vector<Normalizer> steps) {
  return [steps = std::move(steps)](std::string& text) {
    for (const Normalizer& step : steps) {
      step(text);
      check_growth(text);
    }
  };
}

Normalizer bert(const Json& spec) {
  const bool clean = spec.value("clean_text", true);
  const bool space_chinese = spec.value("handle_chinese_chars", true);
  const bool lower = spec.value("lowercase", true);
  const Json strip_accents = spec.value("strip_accents", Json());
  std::vector<Normalizer> steps{per_character([=](std::string& out, char32_t c) {
    if (clean && (c == 0xfffd || is_control(c))) return;
    const bool spaced = space_chinese && is_chinese(c);
    if (spaced) out += ' ';
    append(out, clean && is_space(c) ? U' ' : c);
    if (spaced) out += ' ';
  })};
  if (strip_accents.is_null() ? lower : strip_accents.get<bool>()) {
    steps.push_back(normal_form("NFD"));
    steps.push_back(without(is_nonspacing_mark));
  }
  if (lower) steps.push_back(per_character(append_lower_case));
  return in_sequence(std::move(steps));
}

Normalizer replace(Pattern pattern, std::string content) {
  return [pattern = std::move(pattern), content = std::move(content)](std::string& text) {
    std::string result;
    std::size_t done = 0;
    while (const std::optional<Match> match = pattern(text, done)) {
      result.append(text, done, match->begin - done).append(content);
      done = match->end;
      check_growth(result);
    }
    text = result.append(text, done);
  };
}

Normalizer strip(bool left, bool right) {
  return [=](std::string& text) {
    if (right) text.resize(trim_end(text).size());
    if (left) text.erase(0, text.size() - trim_start(text).size());
  };
}

/// The clean-up of SentencePiece's "nmt" rules.
void append_for_translation(std::string& out, char32_t c) {
  constexpr std::u32string_view kSpaces = U"\t\n\f\r\u1680\u2028\u2029\u2581\ufeff\ufffd";
  if (kSpaces.find(c) != std::u32string_view::npos || (c >= 0x200b && c <= 0x200f)) return out.push_back(' ');
  if (c == 0 || (c >= ' ' && c != 0x7f && c != 0x8f && c != 0x9f)) append(out, c);
}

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

/// SentencePiece's normalisation rules, the "Precompiled" normalizer. They are applied as `tokenizers` does:
/// to each short grapheme as a whole, and otherwise to each character.
class CharacterMap {
 public:
  explicit CharacterMap(std::string_view base64) {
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

  void operator()(std::string& text) const {
    std::string result;
    result.reserve(text.size());
    for (std::size_t begin = 0, end = 0; begin < text.size(); begin = end) {
      end = grapheme_end(text, begin);
      append_grapheme(std::string_view(text).substr(begin, end - begin), result);
    }
    text.swap(result);
  }

 private:
  static constexpr std::size_t kShortGraphemeBytes = 5;
  static constexpr std::uint32_t kTopBit = 1U << 31;

  // The fields of a unit of the trie.
  static bool has_leaf(std::uint32_t unit) { return (unit & 0x100) != 0; }
  static std::uint32_t label(std::uint32_t unit) { return unit & (kTopBit | 0xff); }
  static std::uint32_t offset(std::uint32_t unit) { return (unit >> 10) << ((unit & 0x200) != 0 ? 8 : 0); }

  [[noreturn]] static void refuse() {
    throw InputError("its precompiled_charsmap is damaged; save it again");
  }

  /// What replaces the shortest start of `text` that has a rule.
  std::optional<std::string_view> find(std::string_view text) const {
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

  void append_grapheme(std::string_view grapheme, std::string& out) const {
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

  /// A double-array trie, whose values are positions in `replacements_`.
  std::vector<std::uint32_t> units_;
  /// Each ends with a zero byte.
  std::string replacements_;
};

Normalizer precompiled(const Json& rules) {
  if (rules.is_null() || rules.get_ref<const std::string&>().empty()) return in_sequence({});
  return CharacterMap(rules.get_ref<const std::string&>());
}

}  // namespace

Normalizer make_normalizer(const Json& spec) {
  if (spec.is_null()) return in_sequence({});
  const std::string type = spec.at("type");
  if (type == "BertNormalizer") return bert(spec);
  if (type == "Precompiled") return precompiled(spec.at("precompiled_charsmap"));
  if (type == "Nmt") return per_character(append_for_translation);
  if (type == "Lowercase") return per_character(append_lower_case);
  if (type == "StripAccents") return without(is_mark);
  if (type == "Strip") return strip(spec.at("strip_left"), spec.at("strip_right"));
  if (type == "Replace") return replace(make_pattern(spec.at("pattern")), spec.at("content"));
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") return normal_form(type);
  if (type == "Prepend") {
    return [prefix = spec.at("prepend").get<std::string>()](std::string& text) {
      if (!text.empty()) text.insert(0, prefix);
    };
  }
  if (type != "Sequence") refuse_stage("normalizer", type);
  std::vector<Normalizer> steps;
  for (const Json& step : spec.at("normalizers")) steps.push_back(make_normalizer(step));
  return in_sequence(std::move(steps));
}

}  // namespace shardrun::data
