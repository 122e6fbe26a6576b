#include "runtime/models/lookup_keys.h"

namespace shardrun::models {

std::vector<std::int64_t> lookup_keys(const Pass& pass, LookupKey key, const TableOptions& table) {
  const data::Batch& batch = *pass.batch;
  if (key == LookupKey::kToken) return batch.input_ids;
  if (key == LookupKey::kTokenType && !batch.token_type_ids.empty()) return batch.token_type_ids;
  std::vector<std::int64_t> keys(batch.input_ids.size(), 0);
  if (key == LookupKey::kPosition) {
    for (std::int64_t i = 0; i < std::ssize(keys); ++i) keys[i] = i % batch.length;
  }
  if (key == LookupKey::kPositionAfterPadding) {
    const std::int64_t padding = *table.padding_row;
    std::int64_t position = padding;
    for (std::int64_t i = 0; i < std::ssize(keys); ++i) {
      if (i % batch.length == 0) position = padding;
      keys[i] = batch.input_ids[i] == padding ? padding : ++position;
    }
  }
  return keys;
}

}  // namespace shardrun::models
