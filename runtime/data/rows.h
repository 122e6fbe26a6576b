#pragma once

#include <cstdint>
#include <set>
#include <string>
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

/// The bits of a Token, a label or a float.
using Word = std::uint32_t;

/// A row is its tokens and then their labels, if it has any; or else its vectors, one after another.
struct RowFormat {
  /// The numbers in a vector; 0 for tokens.
  std::int64_t features = 0;
  bool token_labels = false;
  /// A list of labels follows the tokens, with a length of its own.
  bool label_lists = false;
  /// Such a list has a 0 or a 1 for every class.
  bool multi_hot = false;

  std::int64_t words(std::int64_t length) const {
    return length * (features > 0 ? features : token_labels ? 2 : 1);
  }
};

struct RowFacts {
  /// Tokens or vectors.
  std::uint32_t length = 0;
  /// It was longer, and lost the rest.
  bool cut = false;
  /// It has labels for its tokens, and all are kNoLabel.
  bool unlabelled = false;
  /// Of its list of labels.
  std::uint32_t list_length = 0;
};

/// A few rows, as they are made.
struct Rows {
  std::vector<Word> words;
  std::vector<RowFacts> facts;
  /// What the user should be told of them, once in a job.
  std::set<std::string> notes;
};

}  // namespace shardrun::data
