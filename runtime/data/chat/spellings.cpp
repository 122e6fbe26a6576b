#include "runtime/data/chat/spellings.h"

#include <bit>
#include <charconv>
#include <span>

#include <absl/strings/str_replace.h>
#include <nlohmann/json.hpp>

#include "runtime/data/tokenizer/characters.h"
#include "runtime/data/tokenizer/spec.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

/// The bytes that are shown at each end of a long stretch, and of a row before the rest is left out.
constexpr std::size_t kShownEdge = 120;
constexpr std::size_t kShownRow = 1200;

std::string from_piece(std::string_view piece, const nlohmann::json& model) {
  if (piece.size() == 6 && piece.starts_with("<0x") && piece.ends_with('>')) {
    int byte = 0;
    std::from_chars(&piece[3], &piece[5], byte, 16);
    return {static_cast<char>(byte)};
  }
  const auto affix = [&](const char* key) {
    return model.contains(key) && model[key].is_string() ? model[key].get<std::string>() : "";
  };
  if (const std::string prefix = affix("continuing_subword_prefix"); piece.starts_with(prefix))
    piece.remove_prefix(prefix.size());
  if (const std::string suffix = affix("end_of_word_suffix"); piece.ends_with(suffix))
    piece.remove_suffix(suffix.size());
  return absl::StrReplaceAll(piece, {{"▁", " "}});
}

/// Valid UTF-8 on one line.
std::string on_one_line(std::string_view bytes) {
  std::string text;
  for (std::size_t at = 0; at < bytes.size();) append(text, next_character(bytes, at));
  if (text.size() > 3 * kShownEdge) {
    const auto character_at = [&](std::size_t at) {
      while ((text[at] & 0xc0) == 0x80) --at;
      return at;
    };
    text = text.substr(0, character_at(kShownEdge)) + " … " +
           text.substr(character_at(text.size() - kShownEdge));
  }
  return absl::StrReplaceAll(text, {{"\n", "\\n"}, {"\r", "\\r"}, {"\t", "\\t"}});
}

}  // namespace

Spellings::Spellings(const std::filesystem::path& folder) {
  const nlohmann::json spec = read_tokenizer_spec(folder);
  const nlohmann::json& model = spec.at("model");
  const bool by_bytes =
      spec.value("pre_tokenizer", nlohmann::json()).dump().find("\"ByteLevel\"") != std::string::npos;
  const auto set = [&](std::size_t id, std::string text) {
    if (id >= texts_.size()) texts_.resize(id + 1);
    texts_[id] = std::move(text);
  };
  const nlohmann::json& vocabulary = model.at("vocab");
  std::size_t index = 0;
  for (const auto& [key, entry] : vocabulary.items()) {
    const std::string piece = vocabulary.is_array() ? entry.at(0).get<std::string>() : key;
    set(vocabulary.is_array() ? index++ : entry.get<std::size_t>(),
        by_bytes ? bytes_of_letters(piece).value_or(piece) : from_piece(piece, model));
  }
  for (const nlohmann::json& token : spec.at("added_tokens")) {
    set(token.at("id"), token.at("content"));
    added_.insert(token.at("id").get<std::int32_t>());
  }
  const nlohmann::json& settings = spec.at("settings");
  for (const nlohmann::json& tokens : {settings, settings.value("extra_special_tokens", nlohmann::json())}) {
    for (const auto& [name, text] : tokens.items()) {
      if (name.ends_with("_token") && text.is_string()) named_[name] = text;
    }
  }
}

std::string Spellings::show_a_row(const Rows& rows, RowFormat format) const {
  std::span<const Word> words = rows.words;
  for (const RowFacts& row : rows.facts) {
    if (row.unlabelled) {
      words = words.subspan(format.words(row.length));
      continue;
    }
    const auto learnt = [&](std::size_t at) {
      return !format.token_labels || std::bit_cast<std::int32_t>(words[row.length + at]) != kNoLabel;
    };
    std::string line;
    for (std::size_t at = 0; at < row.length;) {
      if (line.size() > kShownRow) return line + " …";
      const bool marked = learnt(at);
      std::string stretch;
      for (; at < row.length && learnt(at) == marked; ++at) {
        // A post-processor may add an id that the vocabulary lacks.
        const std::size_t id = std::bit_cast<Token>(words[at]).id;
        if (id < texts_.size()) stretch += texts_[id];
      }
      line += marked ? "⟦" + on_one_line(stretch) + "⟧" : on_one_line(stretch);
    }
    return line;
  }
  return "";
}

}  // namespace shardrun::data
