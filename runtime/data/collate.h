#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/data/dataset.h"
#include "runtime/data/rows.h"

namespace shardrun::data {

/// BERT's recipe: of the chosen tokens 80% become the mask, 10% a random token, and 10% stay.
struct Masking {
  double probability = 0.15;
  std::int64_t mask_id = 0;
  /// Random tokens are below this.
  std::int64_t vocabulary = 0;
  /// Sorted. These are never chosen.
  std::vector<std::int32_t> special_ids;
};

struct Collation {
  config::Task task{};
  std::int64_t pad_id = 0;
  /// For a masked language model whose rows bring no labels.
  std::optional<Masking> masking;
};

/// A data set that pads and labels the rows of each batch as it is asked for.
std::unique_ptr<Dataset> collate(Rows rows, Collation collation);

}  // namespace shardrun::data
