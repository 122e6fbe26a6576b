#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardrun::data {

/// Splits a word into the pieces whose scores have the highest sum.
class Unigram {
 public:
  struct Piece {
    std::string text;
    double score = 0;
    std::int32_t id = 0;
  };

  Unigram(std::vector<Piece> pieces, std::optional<std::int32_t> unknown_id, bool byte_fallback);

  void operator()(std::string_view word, std::vector<std::int32_t>& ids) const;

 private:
  /// The last piece of the best split that ends at some byte.
  struct Step {
    /// -1 until a split is found.
    std::int64_t begin = -1;
    std::int32_t id = 0;
    double total = 0;
  };

  std::vector<Step> best_steps(std::string_view word) const;
  void append_unknown(std::string_view text, std::vector<std::int32_t>& ids) const;
  std::optional<std::int32_t> find(std::string_view text) const;

  /// Sorted by text, so that those with the same start are together.
  std::vector<Piece> pieces_;
  std::optional<std::int32_t> unknown_id_;
  double unknown_score_ = 0;
  bool byte_fallback_;
};

}  // namespace shardrun::data
