#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/config/task.h"
#include "runtime/data/rows.h"

namespace shardrun::data {

/// The rows for training, evaluation or prediction.
struct Part {
  /// Where the index of its rows starts in the cache file.
  std::int64_t offset = 0;
  /// 0 when the job has no such part.
  std::int64_t rows = 0;
  std::int64_t max_length = 0;
  std::uint64_t fingerprint = 0;
};

/// BERT's recipe: of the chosen tokens 80% become the mask, 10% a random token, and 10% stay.
struct Masking {
  std::int64_t mask_id = 0;
  /// Random tokens are below this. 0 when nothing is masked.
  std::int64_t vocabulary = 0;
  /// Sorted. These are never chosen.
  std::vector<std::int32_t> special_ids;
};

/// All that reading a job's files gives besides their rows, so that a later start opens none of them.
struct Summary {
  config::Task task{};
  RowFormat format;
  /// For a masked language model whose rows bring no labels.
  Masking masking;
  std::vector<std::string> label_names;
  /// The model's, or more if it must grow.
  std::int64_t vocab_size = 0;
  /// The rows came as ids or vectors, so no tokenizer was used.
  bool ready_rows = false;
  /// What the user was told.
  std::vector<std::string> notes;
  Part train;
  Part validation;
  Part test;
};

}  // namespace shardrun::data
