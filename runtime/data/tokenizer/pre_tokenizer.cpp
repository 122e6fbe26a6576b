#include <algorithm>
#include <array>

#include <nlohmann/json.hpp>

#include "runtime/data/tokenizer/characters.h"
#include "runtime/data/tokenizer/pattern.h"
#include "runtime/data/tokenizer/stages.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// What becomes of a delimiter.
enum class Behavior { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

Behavior behavior_named(const std::string& name) {
  if (name == "Removed") return Behavior::kRemoved;
  if (name == "Isolated") return Behavior::kIsolated;
  if (name == "MergedWithPrevious") return Behavior::kMergedWithPrevious;
  if (name == "MergedWithNext") return Behavior::kMergedWithNext;
  if (name == "Contiguous") return Behavior::kContiguous;
  refuse_stage("split behavior", name);
}

/// Whether two neighbouring stretches, each a delimiter or not, belong to one piece.
bool joined(Behavior behavior, bool left, bool right) {
  return (behavior == Behavior::kMergedWithPrevious && !left && right) ||
         (behavior == Behavior::kMergedWithNext && left && !right) ||
         (behavior == Behavior::kContiguous && left == right);
}

/// With `invert`, the delimiters are what the pattern does not match.
PreTokenizer split(Pattern pattern, Behavior behavior, bool invert = false) {
  return [pattern = std::move(pattern), behavior, invert](std::string_view text, bool at_start,
                                                          const Emit& emit) {
    Match piece;
    bool was_delimiter = false;
    const auto flush = [&] {
      const bool removed = behavior == Behavior::kRemoved && was_delimiter;
      if (piece.end > piece.begin && !removed) {
        emit(text.substr(piece.begin, piece.end - piece.begin), at_start && piece.begin == 0);
      }
      piece.begin = piece.end;
    };
    const auto extend = [&](std::size_t end, bool delimiter) {
      if (end == piece.end) return;
      if (!joined(behavior, was_delimiter, delimiter)) flush();
      piece.end = end;
      was_delimiter = delimiter;
    };
    while (const std::optional<Match> match = pattern(text, piece.end)) {
      extend(match->begin, invert);
      extend(match->end, !invert);
    }
    extend(text.size(), invert);
    flush();
  };
}

PreTokenizer whole() {
  return [](std::string_view text, bool at_start, const Emit& emit) { emit(text, at_start); };
}

PreTokenizer chain(PreTokenizer first, PreTokenizer second) {
  return [first = std::move(first), second = std::move(second)](std::string_view text, bool at_start,
                                                                const Emit& emit) {
    first(text, at_start, [&](std::string_view piece, bool leads) {
      check_growth(piece);
      second(piece, leads, emit);
    });
  };
}

PreTokenizer at_spaces() { return split(character_pattern(is_space), Behavior::kRemoved); }

PreTokenizer spell_bytes() {
  return [letters = letters_of_bytes(), spelled = std::string()](std::string_view text, bool at_start,
                                                                 const Emit& emit) mutable {
    spelled.resize(std::max(spelled.size(), 2 * text.size()));
    char* out = spelled.data();
    for (const char byte : text) {
      const char32_t letter = letters[static_cast<unsigned char>(byte)];
      // In UTF-8, none takes more than two bytes.
      if (letter >= 0x80) *out++ = static_cast<char>(0xc0 | letter >> 6);
      *out++ = static_cast<char>(letter < 0x80 ? letter : 0x80 | (letter & 0x3f));
    }
    emit({spelled.data(), out}, at_start);
  };
}

PreTokenizer byte_level(const Json& spec) {
  PreTokenizer result = spell_bytes();
  if (spec.value("use_regex", true))
    result = chain(split(regex_pattern(kGpt2Words), Behavior::kIsolated), result);
  if (!spec.value("add_prefix_space", true)) return result;
  const auto add_space = [](std::string_view text, bool at_start, const Emit& emit) {
    emit((text.starts_with(' ') ? "" : " ") + std::string(text), at_start);
  };
  return chain(add_space, result);
}

/// SentencePiece writes a space as a visible mark, and puts one before the text.
PreTokenizer metaspace(const Json& spec) {
  const std::string mark = spec.at("replacement");
  const std::string scheme =
      spec.value("add_prefix_space", true) ? spec.value("prepend_scheme", "always") : "never";
  if (scheme != "always" && scheme != "first" && scheme != "never") refuse_stage("prepend_scheme", scheme);
  if (mark.empty() || mark.size() > 4) refuse_stage("Metaspace replacement", mark);
  PreTokenizer result = [mark, always = scheme == "always", first = scheme == "first",
                         marked = std::string()](std::string_view text, bool at_start,
                                                 const Emit& emit) mutable {
    const bool has_mark = text.starts_with(' ') || text.starts_with(mark);
    marked = !has_mark && (always || (first && at_start)) ? mark : "";
    for (const char& c : text) marked += c == ' ' ? std::string_view(mark) : std::string_view(&c, 1);
    emit(marked, at_start);
  };
  if (!spec.value("split", true)) return result;
  return chain(result, split(make_pattern({{"String", mark}}), Behavior::kMergedWithNext));
}

}  // namespace

std::array<char32_t, 256> letters_of_bytes() {
  std::array<char32_t, 256> letters{};
  char32_t spare = 0x100;
  for (char32_t byte = 0; byte < letters.size(); ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    letters[byte] = visible ? byte : spare++;
  }
  return letters;
}

PreTokenizer make_pre_tokenizer(const Json& spec) {
  if (spec.is_null()) return whole();
  const std::string type = spec.at("type");
  if (type == "ByteLevel") return byte_level(spec);
  if (type == "Metaspace") return metaspace(spec);
  if (type == "WhitespaceSplit") return at_spaces();
  if (type == "Whitespace") {
    return chain(at_spaces(), split(character_pattern(is_word_character), Behavior::kContiguous));
  }
  if (type == "BertPreTokenizer") {
    return chain(at_spaces(), split(character_pattern(is_punctuation), Behavior::kIsolated));
  }
  if (type == "Punctuation") {
    return split(character_pattern(is_punctuation), behavior_named(spec.value("behavior", "Isolated")));
  }
  if (type == "Digits") {
    return split(character_pattern(is_numeric),
                 spec.value("individual_digits", false) ? Behavior::kIsolated : Behavior::kContiguous);
  }
  if (type == "Split") {
    return split(make_pattern(spec.at("pattern")), behavior_named(spec.at("behavior")),
                 spec.value("invert", false));
  }
  if (type != "Sequence") refuse_stage("pre_tokenizer", type);
  PreTokenizer result = whole();
  for (const Json& step : spec.at("pretokenizers")) result = chain(result, make_pre_tokenizer(step));
  return result;
}

}  // namespace shardrun::data
