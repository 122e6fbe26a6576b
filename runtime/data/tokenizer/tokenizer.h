#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/data/rows.h"
#include "runtime/data/tokenizer/added_tokens.h"
#include "runtime/data/tokenizer/family.h"
#include "runtime/data/tokenizer/spec.h"
#include "runtime/data/tokenizer/word_cache.h"

namespace shardrun::data {

/// Gives the ids that Hugging Face's `tokenizers` gives. It keeps scratch space and a cache of words, so
/// each thread needs its own copy. Copies share the vocabulary.
class Tokenizer {
 public:
  /// Throws InputError, which names any part that is not supported.
  explicit Tokenizer(const std::filesystem::path& folder, const TokenizerOptions& options = {});

  /// Appends the tokens of a text or a pair, with the special tokens around them. The texts are valid
  /// UTF-8. To keep within `max_length`, the longer one is cut first. Returns whether anything was cut.
  bool encode(std::string_view first, std::optional<std::string_view> second,
              std::optional<std::int64_t> max_length, std::vector<Token>& out);

  /// The ids of a text alone, without the special tokens around it.
  std::vector<std::int32_t> encode_bare(std::string_view text) {
    std::vector<std::int32_t> ids;
    encode_text(text, ids);
    return ids;
  }

  /// The same for a text that comes as words, into an empty `out`. Each token's word is in `owners`, or -1
  /// for one that the tokenizer added.
  bool encode_words(std::span<const std::string> words, std::int64_t max_length, std::vector<Token>& out,
                    std::vector<std::int32_t>& owners);

  Family family() const { return family_; }
  /// One more than the highest id.
  std::int64_t size() const { return size_; }
  /// Its model_max_length.
  std::int64_t max_length() const { return max_length_; }
  std::optional<std::int32_t> mask_id() const { return mask_id_; }
  /// What ends a sequence.
  std::optional<std::int32_t> end_id() const { return end_id_; }
  /// Sorted.
  std::vector<std::int32_t> special_ids() const { return {special_ids_.begin(), special_ids_.end()}; }

 private:
  void build(nlohmann::json spec);
  std::int32_t note_id(std::int64_t id);
  void add_token(const nlohmann::json& spec, const nlohmann::json& settings);
  void encode_text(std::string_view text, std::vector<std::int32_t>& ids);
  bool truncate(std::int64_t limit, std::int64_t specials);

  Family family_{};
  std::int64_t size_ = 0;
  std::int64_t max_length_ = 0;
  std::optional<std::int32_t> mask_id_;
  std::optional<std::int32_t> end_id_;
  std::set<std::int32_t> special_ids_;
  bool cut_left_ = false;
  bool typed_ = true;

  WordCache cache_;
  std::string normalized_;
  std::array<std::vector<std::int32_t>, 2> texts_;

  Normalizer normalize_;
  PreTokenizer split_;
  std::shared_ptr<const WordModel> model_;
  Templates templates_;
  /// Looked for before the text is normalised, and after.
  AddedTokens raw_tokens_;
  AddedTokens normalized_tokens_;
};

}  // namespace shardrun::data
