#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "runtime/data/tokenizer/stages.h"

namespace shardrun::data {

/// The ids of recent words, in 4 MiB. A word has two places, each one line of the processor's cache, and a
/// new word replaces the one there that was used less recently.
class WordCache {
 public:
  /// Appends the ids of `word`, which is not empty, and asks `model` for them unless they are here.
  void encode(std::string_view word, const WordModel& model, std::vector<std::int32_t>& ids) {
    if (places_.empty()) places_.resize(kPlaces);
    auto& [recent, older] = places_[std::hash<std::string_view>()(word) % kPlaces];
    if (recent.text() != word && older.text() == word) std::swap(recent, older);
    if (recent.text() == word) {
      ids.insert(ids.end(), recent.ids.begin(), recent.ids.begin() + recent.count);
      return;
    }
    const std::size_t before = ids.size();
    model(word, ids);
    const std::size_t count = ids.size() - before;
    if (word.size() > recent.word.size() || count > recent.ids.size()) return;
    older = recent;
    recent.bytes = word.copy(recent.word.data(), word.size());
    recent.count = count;
    std::copy_n(ids.data() + before, count, recent.ids.begin());
  }

 private:
  static constexpr std::size_t kPlaces = 1 << 15;

  struct alignas(64) Entry {
    std::array<std::int32_t, 7> ids;
    std::array<char, 34> word;
    std::uint8_t bytes;
    std::uint8_t count;

    std::string_view text() const { return {word.data(), bytes}; }
  };

  std::vector<std::array<Entry, 2>> places_;
};

}  // namespace shardrun::data
