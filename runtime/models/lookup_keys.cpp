#include "runtime/models/lookup_keys.h"

namespace shardrun::models {

std::vector<std::int64_t> lookup_keys(const Pass& pass, LookupKey key, const EmbeddingOptions& embedding) {
  const data::Batch& batch = *pass.batch;
  std::vector<std::int64_t> keys;
  keys.reserve(pass.start(pass.rows));
  for (std::int64_t row = 0; row < pass.rows; ++row) {
    const std::int64_t length = pass.start(row + 1) - pass.start(row);
    std::int64_t counted = 0;
    for (std::int64_t column = 0; column < length; ++column) {
      const std::int64_t i = row * batch.length + column;
      switch (key) {
        case LookupKey::kToken:
          keys.push_back(batch.input_ids[i]);
          break;
        case LookupKey::kTokenType:
          keys.push_back(batch.token_type_ids.empty() ? 0 : batch.token_type_ids[i]);
          break;
        case LookupKey::kPosition:
          keys.push_back(column);
          break;
        case LookupKey::kPositionAfterPadding:
          keys.push_back(*embedding.padding_row +
                         (batch.input_ids[i] == *embedding.padding_row ? 0 : ++counted));
          break;
      }
    }
  }
  return keys;
}

}  // namespace shardrun::models
