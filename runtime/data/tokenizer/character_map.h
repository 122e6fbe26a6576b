#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardrun::data {

/// SentencePiece's normalisation rules, the "Precompiled" normalizer. They are applied as `tokenizers` does:
/// to each short grapheme as a whole, and otherwise to each character.
class CharacterMap {
 public:
  /// Throws InputError.
  explicit CharacterMap(std::string_view base64);

  void operator()(std::string& text) const;

 private:
  /// What replaces the shortest start of `text` that has a rule.
  std::optional<std::string_view> find(std::string_view text) const;
  void append_grapheme(std::string_view grapheme, std::string& out) const;

  /// A double-array trie, whose values are positions in `replacements_`.
  std::vector<std::uint32_t> units_;
  /// Each ends with a zero byte.
  std::string replacements_;
};

}  // namespace shardrun::data
