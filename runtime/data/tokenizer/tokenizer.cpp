#include "runtime/data/tokenizer/tokenizer.h"

#include <algorithm>
#include <set>

#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/data/tokenizer/added_tokens.h"
#include "runtime/data/tokenizer/spec.h"
#include "runtime/data/tokenizer/stages.h"

namespace shardrun::data {
namespace {

using Ids = std::vector<std::int32_t>;

constexpr std::size_t kCachedWords = 1 << 17;
constexpr std::size_t kCachedWordBytes = 64;

/// The lengths that fit in `room`. Of a pair that must share it evenly, the longer gets an odd token.
std::pair<std::size_t, std::size_t> longest_first(std::size_t first, std::size_t second, std::size_t room) {
  if (first + second <= room) return {first, second};
  const std::size_t shorter = std::min({first, second, room / 2});
  return first > second ? std::pair(room - shorter, shorter) : std::pair(shorter, room - shorter);
}

}  // namespace

class Tokenizer::Pipeline {
 public:
  explicit Pipeline(const nlohmann::json& spec)
      : normalize_(make_normalizer(spec.value("normalizer", nlohmann::json()))),
        split_(make_pre_tokenizer(spec.value("pre_tokenizer", nlohmann::json()))),
        model_(make_word_model(spec.at("model"))),
        templates_(make_templates(spec.value("post_processor", nlohmann::json()))) {
    for (const nlohmann::json& id : spec.at("model").at("vocab")) note_id(id);
    for (const nlohmann::json& token : spec.at("added_tokens")) add_token(token, spec.at("settings"));
    for (const auto* pieces : {&templates_.single, &templates_.pair}) {
      for (const Templates::Piece& piece : *pieces) {
        if (piece.text < 0) special_ids.insert(note_id(piece.id));
      }
    }
    const nlohmann::json& settings = spec.at("settings");
    // "No limit" is written as 1e30.
    max_length = static_cast<std::int64_t>(std::min(settings.value("model_max_length", 1e18), 1e18));
    cut_left_ = settings.value("truncation_side", "right") == "left";
    const std::vector<std::string> inputs = settings.value("model_input_names", std::vector<std::string>());
    typed_ = inputs.empty() || std::ranges::count(inputs, "token_type_ids") > 0;
  }

  void encode(std::string_view first, std::optional<std::string_view> second,
              std::optional<std::int64_t> limit, std::vector<Token>& out) {
    encode_text(first, texts_[0]);
    encode_text(second.value_or(""), texts_[1]);
    const std::vector<Templates::Piece>& pieces = second ? templates_.pair : templates_.single;
    if (limit) truncate(*limit, std::ranges::count(pieces, -1, &Templates::Piece::text));
    for (const Templates::Piece& piece : pieces) {
      for (const std::int32_t id :
           piece.text < 0 ? std::span(&piece.id, 1) : std::span(std::as_const(texts_[piece.text]))) {
        out.push_back({.id = static_cast<std::uint32_t>(id), .type = typed_ ? piece.type : 0});
      }
    }
  }

  std::int64_t size = 0;
  std::int64_t max_length = 0;
  std::optional<std::int32_t> mask_id;
  std::set<std::int32_t> special_ids;

 private:
  std::int32_t note_id(std::int64_t id) {
    if (id < 0 || id >= Token::kIdLimit) throw InputError("id {} is not in 0 to {}", id, Token::kIdLimit - 1);
    size = std::max(size, id + 1);
    return static_cast<std::int32_t>(id);
  }

  void add_token(const nlohmann::json& spec, const nlohmann::json& settings) {
    AddedTokens::Entry token{.text = spec.at("content"),
                             .id = note_id(spec.at("id")),
                             .single_word = spec.value("single_word", false),
                             .strip_left = spec.value("lstrip", false),
                             .strip_right = spec.value("rstrip", false)};
    const bool special = spec.value("special", false);
    if (special) special_ids.insert(token.id);
    if (token.text == settings.value("mask_token", "")) mask_id = token.id;
    if (special && settings.value("split_special_tokens", false)) return;
    const bool normalized = spec.value("normalized", !special);
    if (normalized) normalize_(token.text);
    (normalized ? normalized_tokens_ : raw_tokens_).add(std::move(token));
  }

  void encode_text(std::string_view text, Ids& ids) {
    ids.clear();
    const Emit on_word = [&](std::string_view word) { encode_word(word, ids); };
    raw_tokens_.split(text, ids, [&](std::string_view raw) {
      normalized_ = raw;
      normalize_(normalized_);
      normalized_tokens_.split(normalized_, ids, [&](std::string_view piece) { split_(piece, on_word); });
    });
  }

  void encode_word(std::string_view word, Ids& ids) {
    if (const auto known = cache_.find(word); known != cache_.end()) {
      ids.insert(ids.end(), known->second.begin(), known->second.end());
      return;
    }
    const std::ptrdiff_t before = std::ssize(ids);
    model_(word, ids);
    if (cache_.size() < kCachedWords && word.size() <= kCachedWordBytes) {
      cache_.emplace(word, Ids(ids.begin() + before, ids.end()));
    }
  }

  void truncate(std::int64_t limit, std::int64_t specials) {
    if (limit <= specials) {
      throw InputError("max_seq_length is {}, which the {} special tokens fill; raise it", limit, specials);
    }
    const auto [first, second] = longest_first(texts_[0].size(), texts_[1].size(), limit - specials);
    for (const auto& [ids, length] : {std::pair(&texts_[0], first), std::pair(&texts_[1], second)}) {
      if (cut_left_) ids->erase(ids->begin(), ids->end() - length);
      ids->resize(length);
    }
  }

  Normalizer normalize_;
  PreTokenizer split_;
  WordModel model_;
  Templates templates_;
  /// Looked for before the text is normalised, and after.
  AddedTokens raw_tokens_;
  AddedTokens normalized_tokens_;
  bool cut_left_ = false;
  bool typed_ = true;

  TextMap<Ids> cache_;
  std::string normalized_;
  std::array<Ids, 2> texts_;
};

Tokenizer::Tokenizer(const std::filesystem::path& folder) {
  try {
    const nlohmann::json spec = read_tokenizer_spec(folder);
    try {
      pipeline_ = std::make_unique<Pipeline>(spec);
    } catch (const InputError& error) {
      throw InputError("the tokenizer in {}: {}", folder.string(), error.what());
    }
  } catch (const nlohmann::json::exception& error) {
    throw InputError("the tokenizer in {} is damaged ({}); save it again", folder.string(), error.what());
  }
}

Tokenizer::~Tokenizer() = default;

void Tokenizer::encode(std::string_view first, std::optional<std::string_view> second,
                       std::optional<std::int64_t> max_length, std::vector<Token>& out) {
  pipeline_->encode(first, second, max_length, out);
}

std::int64_t Tokenizer::size() const { return pipeline_->size; }
std::int64_t Tokenizer::max_length() const { return pipeline_->max_length; }
std::optional<std::int32_t> Tokenizer::mask_id() const { return pipeline_->mask_id; }

std::vector<std::int32_t> Tokenizer::special_ids() const {
  return {pipeline_->special_ids.begin(), pipeline_->special_ids.end()};
}

}  // namespace shardrun::data
