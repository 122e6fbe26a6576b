#include <nlohmann/json.hpp>

#include "runtime/data/tokenizer/character_map.h"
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

Normalizer normal_form(NormalForm form) {
  return [form](std::string& text) { normalize_unicode(text, form); };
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
    steps.push_back(normal_form({}));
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
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    return normal_form({.compose = type.ends_with('C'), .compatibility = type[2] == 'K'});
  }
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
