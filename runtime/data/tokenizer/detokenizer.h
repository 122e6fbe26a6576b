#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include <nlohmann/json_fwd.hpp>

namespace shardrun::data {

/// Turns ids back into text, as transformers' decode() does with skip_special_tokens.
class Detokenizer {
 public:
  /// From read_tokenizer_spec(). Throws InputError for a decoder that is not supported.
  explicit Detokenizer(const nlohmann::json& spec);

  /// Valid UTF-8, without spaces at its ends. An id that the tokenizer lacks is left out. `tidy` is
  /// clean_up_tokenization_spaces, and without it the tokenizer's own setting applies.
  std::string decode(std::span<const std::int64_t> ids, bool tidy) const;

 private:
  /// Without the special ones.
  std::unordered_map<std::int64_t, std::string> tokens_;
  std::function<void(std::vector<std::string>& tokens)> decode_;
  bool may_tidy_ = true;
  bool always_tidy_ = false;
};

}  // namespace shardrun::data
