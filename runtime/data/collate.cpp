#include "runtime/data/collate.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/data/random.h"

namespace shardrun::data {
namespace {

using config::Task;

void mask(const Masking& masking, Random random, std::span<const Token> tokens, std::int64_t* ids,
          std::int64_t* labels) {
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    if (random.uniform() >= masking.probability) continue;
    if (tokens[i].padding != 0 || std::ranges::binary_search(masking.special_ids, ids[i])) continue;
    labels[i] = ids[i];
    const double fate = random.uniform();
    if (fate < 0.9) ids[i] = fate < 0.8 ? masking.mask_id : random.below(masking.vocabulary);
  }
}

class CollatedRows final : public Dataset {
 public:
  CollatedRows(Rows rows, Collation collation) : rows_(std::move(rows)), collation_(std::move(collation)) {}

  std::int64_t size() const override { return rows_.size(); }

  Batch batch(std::span<const std::int64_t> rows, std::uint64_t seed) const override {
    Batch batch = inputs(rows);
    if (collation_.task == Task::kClassification || collation_.task == Task::kRegression) {
      label_rows(rows, batch);
    } else {
      label_tokens(rows, seed, batch);
    }
    return batch;
  }

  std::int64_t max_length() const override {
    std::int64_t longest = 0;
    for (std::int64_t i = 0; i < size(); ++i) longest = std::max<std::int64_t>(longest, rows_.row(i).size());
    return longest;
  }

  /// Checkpoints store it, so it must never change.
  std::uint64_t fingerprint() const override {
    std::uint64_t hash = 0;
    const auto add = [&hash](std::uint64_t value) { hash = mix(hash ^ value); };
    for (const std::int64_t offset : rows_.offsets) add(offset);
    for (const Token token : rows_.tokens) {
      add((std::uint64_t{token.id} << 8) | (std::uint64_t{token.type} << 1) | std::uint64_t{token.padding});
    }
    for (const std::int32_t label : rows_.token_labels) add(label);
    for (const std::int32_t label : rows_.classes) add(label);
    for (const float target : rows_.targets) add(std::bit_cast<std::uint32_t>(target));
    return hash;
  }

 private:
  Batch inputs(std::span<const std::int64_t> rows) const {
    Batch batch{.rows = std::ssize(rows)};
    for (const std::int64_t row : rows) {
      if (row < 0 || row >= size()) throw Error("there is no row {} among the data's {}", row, size());
      batch.length = std::max<std::int64_t>(batch.length, rows_.row(row).size());
    }
    const std::int64_t cells = batch.rows * batch.length;
    batch.input_ids.assign(cells, collation_.pad_id);
    batch.attention_mask.assign(cells, 0);
    batch.token_type_ids.assign(cells, 0);
    bool typed = false;
    for (std::int64_t i = 0; i < batch.rows; ++i) {
      std::int64_t cell = i * batch.length;
      for (const Token token : rows_.row(rows[i])) {
        batch.input_ids[cell] = token.id;
        batch.attention_mask[cell] = 1 - token.padding;
        batch.token_type_ids[cell++] = token.type;
        batch.tokens += 1 - token.padding;
        typed = typed || token.type != 0;
      }
    }
    if (batch.tokens == cells) batch.attention_mask.clear();
    if (!typed) batch.token_type_ids.clear();
    return batch;
  }

  void label_rows(std::span<const std::int64_t> rows, Batch& batch) const {
    for (const std::int64_t row : rows) {
      if (collation_.task == Task::kRegression) {
        batch.targets.push_back(rows_.targets[row]);
      } else {
        batch.labels.push_back(rows_.classes[row]);
      }
    }
    batch.loss_terms = batch.rows;
  }

  void label_tokens(std::span<const std::int64_t> rows, std::uint64_t seed, Batch& batch) const {
    batch.labels.assign(batch.input_ids.size(), kNoLabel);
    const std::int64_t first_predicted = collation_.task == Task::kCausalLm ? 1 : 0;
    for (std::int64_t i = 0; i < batch.rows; ++i) {
      const std::span<const Token> tokens = rows_.row(rows[i]);
      std::int64_t* labels = &batch.labels[i * batch.length];
      if (!rows_.token_labels.empty()) {
        std::copy_n(rows_.token_labels.begin() + rows_.offsets[rows[i]], tokens.size(), labels);
      } else if (collation_.masking) {
        mask(*collation_.masking, Random(derive_seed(seed, "mask", rows[i])), tokens,
             &batch.input_ids[i * batch.length], labels);
      } else {
        std::ranges::transform(tokens, labels, [](Token token) {
          return token.padding != 0 ? kNoLabel : static_cast<std::int32_t>(token.id);
        });
      }
      batch.loss_terms += std::count_if(labels + first_predicted, labels + batch.length,
                                        [](std::int64_t label) { return label != kNoLabel; });
    }
  }

  Rows rows_;
  Collation collation_;
};

}  // namespace

std::unique_ptr<Dataset> collate(Rows rows, Collation collation) {
  return std::make_unique<CollatedRows>(std::move(rows), std::move(collation));
}

}  // namespace shardrun::data
