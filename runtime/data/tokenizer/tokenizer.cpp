#include "runtime/data/tokenizer/tokenizer.h"

#include <algorithm>
#include <span>
#include <utility>

#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/data/limits.h"

namespace shardrun::data {
namespace {

using Json = nlohmann::json;
using Ids = std::vector<std::int32_t>;

/// The lengths that fit in `room`. Of a pair that must share it evenly, the longer gets an odd token.
std::pair<std::size_t, std::size_t> longest_first(std::size_t first, std::size_t second, std::size_t room) {
  if (first + second <= room) return {first, second};
  const std::size_t shorter = std::min({first, second, room / 2});
  return first > second ? std::pair(room - shorter, shorter) : std::pair(shorter, room - shorter);
}

std::int32_t checked_id(std::int64_t id) {
  if (id < 0 || id >= Token::kIdLimit) throw InputError("id {} is not in 0 to {}", id, Token::kIdLimit - 1);
  return static_cast<std::int32_t>(id);
}

int count_stages(const Json& spec) {
  int count = spec.is_object() && spec.contains("type") ? 1 : 0;
  if (!spec.is_structured()) return count;
  for (const Json& part : spec) count += count_stages(part);
  return count;
}

/// Llama's BPE takes a whole text as one word, which is slow and defeats the cache of words. If no token has
/// a space mark after another character, cutting the text at those places changes nothing.
bool may_cut_at_marks(const Json& model) {
  constexpr std::string_view kMark = "▁";
  if (!model.contains("merges") || !model.at("vocab").contains(kMark) ||
      model.value("ignore_merges", false)) {
    return false;
  }
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    const Json affix = model.value(key, Json());
    if (!affix.is_null() && !affix.get_ref<const std::string&>().empty()) return false;
  }
  return std::ranges::all_of(model["vocab"].get_ref<const Json::object_t&>(), [&](const auto& entry) {
    std::string_view token = entry.first;
    while (token.starts_with(kMark)) token.remove_prefix(kMark.size());
    return token.find(kMark) == std::string_view::npos;
  });
}

}  // namespace

Tokenizer::Tokenizer(const std::filesystem::path& folder, const TokenizerOptions& options) try {
  Json spec = read_tokenizer_spec(folder, options);
  try {
    build(std::move(spec));
  } catch (const InputError& error) {
    throw InputError("the tokenizer in {}: {}", folder.string(), error.what());
  }
} catch (const Json::exception& error) {
  throw InputError("the tokenizer in {} is damaged ({}); save it again", folder.string(), error.what());
}

void Tokenizer::build(Json spec) {
  family_ = spec.at("family");
  model_ = std::make_shared<const WordModel>(make_word_model(spec.at("model")));
  for (const char* part : {"normalizer", "pre_tokenizer", "post_processor"}) {
    if (count_stages(spec[part]) > kMaxStages)
      throw InputError("its {} has over {} stages", part, kMaxStages);
  }
  const Json& vocabulary = spec["model"].at("vocab");
  if (vocabulary.is_array()) {
    size_ = checked_id(std::ssize(vocabulary));
  } else {
    for (const Json& id : vocabulary) note_id(id);
  }
  if (may_cut_at_marks(spec["model"])) {
    const Json cut{{"type", "Split"}, {"pattern", {{"Regex", "▁*+[^▁]++|▁++"}}}, {"behavior", "Isolated"}};
    spec["pre_tokenizer"] = {{"type", "Sequence"},
                             {"pretokenizers", Json::array({spec["pre_tokenizer"], cut})}};
  }
  normalize_ = make_normalizer(spec.at("normalizer"));
  split_ = make_pre_tokenizer(spec.at("pre_tokenizer"));
  templates_ = make_templates(spec.at("post_processor"));
  for (const Json& token : spec.at("added_tokens")) add_token(token, spec.at("settings"));
  for (const auto* pieces : {&templates_.single, &templates_.pair}) {
    for (const Templates::Piece& piece : *pieces) {
      if (piece.text < 0) special_ids_.insert(note_id(piece.id));
    }
  }
  const Json& settings = spec.at("settings");
  // "No limit" is written as 1e30.
  max_length_ = static_cast<std::int64_t>(std::clamp(settings.value("model_max_length", 1e18), 2.0, 1e18));
  cut_left_ = settings.value("truncation_side", "right") == "left";
  const std::vector<std::string> inputs = settings.at("model_input_names");
  typed_ = std::ranges::count(inputs, "token_type_ids") > 0;
}

bool Tokenizer::encode(std::string_view first, std::optional<std::string_view> second,
                       std::optional<std::int64_t> max_length, std::vector<Token>& out) {
  encode_text(first, texts_[0]);
  encode_text(second.value_or(""), texts_[1]);
  const std::vector<Templates::Piece>& pieces = second ? templates_.pair : templates_.single;
  const bool cut =
      max_length && truncate(*max_length, std::ranges::count(pieces, -1, &Templates::Piece::text));
  for (const Templates::Piece& piece : pieces) {
    for (const std::int32_t id :
         piece.text < 0 ? std::span(&piece.id, 1) : std::span(std::as_const(texts_[piece.text]))) {
      out.push_back({.id = static_cast<std::uint32_t>(id), .type = typed_ ? piece.type : 0});
    }
  }
  return cut;
}

bool Tokenizer::encode_words(std::span<const std::string> words, std::int64_t max_length,
                             std::vector<Token>& out, Ids& owners) {
  auto& [ids, scratch] = texts_;
  ids.clear();
  Ids word_of;
  for (std::int32_t word = 0; word < std::ssize(words); ++word) {
    encode_text(words[word], scratch);
    ids.insert(ids.end(), scratch.begin(), scratch.end());
    word_of.resize(ids.size(), word);
  }
  scratch.clear();
  const bool cut = truncate(max_length, std::ranges::count(templates_.single, -1, &Templates::Piece::text));
  const std::size_t first = cut_left_ ? word_of.size() - ids.size() : 0;
  for (const Templates::Piece& piece : templates_.single) {
    const bool added = piece.text < 0;
    for (std::size_t i = 0; i < (added ? 1 : ids.size()); ++i) {
      out.push_back(
          {.id = static_cast<std::uint32_t>(added ? piece.id : ids[i]), .type = typed_ ? piece.type : 0});
      owners.push_back(added ? -1 : word_of[first + i]);
    }
  }
  return cut;
}

std::int32_t Tokenizer::note_id(std::int64_t id) {
  size_ = std::max<std::int64_t>(size_, checked_id(id) + 1);
  return static_cast<std::int32_t>(id);
}

void Tokenizer::add_token(const Json& spec, const Json& settings) {
  AddedTokens::Entry token{.text = spec.at("content"),
                           .id = note_id(spec.at("id")),
                           .single_word = spec.value("single_word", false),
                           .strip_left = spec.value("lstrip", false),
                           .strip_right = spec.value("rstrip", false)};
  const bool special = spec.value("special", false);
  if (special) special_ids_.insert(token.id);
  if (token.text == settings.value("mask_token", "")) mask_id_ = token.id;
  if (token.text == settings.value("eos_token", "")) end_id_ = token.id;
  if (special && settings.value("split_special_tokens", false)) return;
  const bool normalized = spec.value("normalized", !special);
  if (normalized) normalize_(token.text);
  (normalized ? normalized_tokens_ : raw_tokens_).add(std::move(token));
}

void Tokenizer::encode_text(std::string_view text, Ids& ids) {
  ids.clear();
  const Emit on_word = [&](std::string_view word, bool /*at_start*/) { cache_.encode(word, *model_, ids); };
  raw_tokens_.split(text, true, ids, [&](std::string_view raw, bool at_start) {
    normalized_ = raw;
    normalize_(normalized_);
    normalized_tokens_.split(normalized_, at_start, ids,
                             [&](std::string_view piece, bool leads) { split_(piece, leads, on_word); });
  });
}

bool Tokenizer::truncate(std::int64_t limit, std::int64_t specials) {
  if (limit <= specials) {
    throw InputError("max_seq_length is {}, which the {} special tokens fill; raise it", limit, specials);
  }
  const auto [first, second] = longest_first(texts_[0].size(), texts_[1].size(), limit - specials);
  const bool cut = first + second < texts_[0].size() + texts_[1].size();
  for (const auto& [ids, length] : {std::pair(&texts_[0], first), std::pair(&texts_[1], second)}) {
    if (cut_left_) ids->erase(ids->begin(), ids->end() - length);
    ids->resize(length);
  }
  return cut;
}

}  // namespace shardrun::data
