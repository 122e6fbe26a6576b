#include "runtime/models/block.h"
#include "runtime/models/lora.h"
#include "runtime/zero/dispatch/embedding.h"

namespace shardrun::models {
namespace {

/// For each token of the pass, the row of the embedding that it looks up.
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

}  // namespace

Embedding add_embedding(Blueprint& blueprint, const std::string& name, const EmbeddingOptions& options) {
  const Origin origin = {
      .fill = options.fill, .deviation = blueprint.deviation(), .zero_row = options.padding_row};
  return {blueprint.add({.parameter = {name + ".weight", {options.rows, options.width}},
                         .origin = origin,
                         .is_embedding = true}),
          options, add_factors(blueprint, name, Layer::kEmbedding, options.rows, options.width)};
}

BlockPtr lookup(const Embedding& embedding, LookupKey key) {
  const auto forward = [=](const at::Tensor& input, const Pass& pass) {
    const std::vector<std::int64_t> keys = lookup_keys(pass, key, embedding.options);
    const std::int64_t count = std::ssize(keys);
    const zero::Lookup wanted{.keys = keys,
                              .shape = count,
                              .padding_row = embedding.options.padding_row,
                              .tied_gradient = key == LookupKey::kToken ? pass.tied_gradient : nullptr};
    at::Tensor found = zero::look_up(pass[embedding.weight], wanted);
    if (embedding.factors) found = found.add(low_rank_rows(wanted, *embedding.factors, pass));
    return input.defined() ? input.add(found) : found;
  };
  const auto footprint = [=](Extent& extent) {
    extent.width = embedding.options.width;
    const std::int64_t widened = extent.dtype == c10::kFloat ? 0 : 4 * extent.numel();
    const std::int64_t sums = 4 * std::min(extent.tokens, embedding.options.rows) * extent.width;
    return Footprint{8 * extent.tokens, std::max(3 * extent.bytes(), extent.bytes() + widened + sums)};
  };
  return make_block(forward, footprint);
}

}  // namespace shardrun::models
