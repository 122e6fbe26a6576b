#include "runtime/data/rows.h"

#include <algorithm>

namespace shardrun::data {

Rows Rows::select(const std::function<bool(std::int64_t row)>& keep) const {
  Rows kept;
  for (std::int64_t i = 0; i < size(); ++i) {
    if (!keep(i)) continue;
    kept.tokens.insert(kept.tokens.end(), row(i).begin(), row(i).end());
    if (!token_labels.empty()) {
      kept.token_labels.insert(kept.token_labels.end(), token_labels.begin() + offsets[i],
                               token_labels.begin() + offsets[i + 1]);
    }
    if (!classes.empty()) kept.classes.push_back(classes[i]);
    if (!targets.empty()) kept.targets.push_back(targets[i]);
    kept.end_row();
  }
  return kept;
}

Rows Rows::in_blocks(std::int64_t length) const {
  constexpr std::int64_t kRowsAtATime = 1000;
  Rows blocks;
  blocks.tokens.reserve(tokens.size());
  for (std::int64_t first = 0; first < size(); first += kRowsAtATime) {
    const std::int64_t end = offsets[std::min(first + kRowsAtATime, size())];
    for (std::int64_t begin = offsets[first]; begin + length <= end; begin += length) {
      blocks.tokens.insert(blocks.tokens.end(), tokens.begin() + begin, tokens.begin() + begin + length);
      blocks.end_row();
    }
  }
  return blocks;
}

}  // namespace shardrun::data
