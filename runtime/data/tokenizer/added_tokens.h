#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/data/tokenizer/stages.h"

namespace shardrun::data {

/// Tokens such as [SEP] that are found in the text as they are, and never split.
class AddedTokens {
 public:
  struct Entry {
    std::string text;
    std::int32_t id = 0;
    /// Not inside a word.
    bool single_word = false;
    /// It takes in the spaces on that side.
    bool strip_left = false;
    bool strip_right = false;
  };

  void add(Entry entry);
  /// Goes through the text in order: appends the id of each token, and emits what lies between them.
  void split(std::string_view text, bool at_start, std::vector<std::int32_t>& ids, const Emit& emit) const;

 private:
  /// By first byte, longest first.
  std::array<std::vector<Entry>, 256> entries_;
};

}  // namespace shardrun::data
