#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace shardrun::data {

inline constexpr std::int32_t kNoLabel = -100;

struct Token {
  static constexpr std::int64_t kIdLimit = 1 << 24;
  static constexpr std::int64_t kTypeLimit = 1 << 7;

  std::uint32_t id : 24 = 0;
  std::uint32_t type : 7 = 0;
  /// Its attention_mask is 0.
  std::uint32_t padding : 1 = 0;
};

/// Ragged rows in flat arrays. Each kind of label is there for all rows or for none.
struct Rows {
  /// Row i has tokens [offsets[i], offsets[i + 1]).
  std::vector<std::int64_t> offsets{0};
  std::vector<Token> tokens;
  /// One for each token.
  std::vector<std::int32_t> token_labels;
  /// One for each row.
  std::vector<std::int32_t> classes;
  std::vector<float> targets;

  std::int64_t size() const { return std::ssize(offsets) - 1; }
  std::span<const Token> row(std::int64_t i) const {
    return std::span(tokens).subspan(offsets[i], offsets[i + 1] - offsets[i]);
  }
  /// Makes a row of the tokens added since the last one.
  void end_row() { offsets.push_back(std::ssize(tokens)); }

  Rows select(const std::function<bool(std::int64_t row)>& keep) const;

  /// Joins the rows and cuts them into blocks of `length` tokens, as run_clm.py and run_mlm.py do: a
  /// thousand rows at a time, dropping what is left over of each thousand.
  Rows in_blocks(std::int64_t length) const;
};

}  // namespace shardrun::data
