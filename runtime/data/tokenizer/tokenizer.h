#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "runtime/data/rows.h"

namespace shardrun::data {

/// Gives the ids that Hugging Face's `tokenizers` gives. It keeps scratch space and a cache of words, so
/// each thread needs its own copy. Copies share the vocabulary.
class Tokenizer {
 public:
  /// Throws InputError, which names any part that is not supported.
  explicit Tokenizer(const std::filesystem::path& folder);
  Tokenizer(const Tokenizer& other);
  ~Tokenizer();

  /// Appends the tokens of a text or a pair, with the special tokens around them. The texts are valid
  /// UTF-8. To keep within `max_length`, the longer one is cut first. Returns whether anything was cut.
  bool encode(std::string_view first, std::optional<std::string_view> second,
              std::optional<std::int64_t> max_length, std::vector<Token>& out);

  /// One more than the highest id.
  std::int64_t size() const;
  /// Its model_max_length.
  std::int64_t max_length() const;
  std::optional<std::int32_t> mask_id() const;
  /// What ends a sequence.
  std::optional<std::int32_t> end_id() const;
  /// Sorted.
  std::vector<std::int32_t> special_ids() const;

 private:
  class Pipeline;
  std::unique_ptr<Pipeline> pipeline_;
};

}  // namespace shardrun::data
