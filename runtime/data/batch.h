#pragma once

#include <cstdint>
#include <vector>

namespace shardrun::data {

/// One micro-batch, padded on the right to its longest row. The matrices are [rows, length], row-major.
struct Batch {
  std::int64_t rows = 0;
  std::int64_t length = 0;
  /// Empty when the rows are vectors.
  std::vector<std::int64_t> input_ids;
  /// 1 for a real token. Empty when all are real.
  std::vector<std::int64_t> attention_mask;
  /// Empty when all are 0.
  std::vector<std::int64_t> token_type_ids;
  /// Classification: [rows]. Language models and token classification: [rows, length], not shifted.
  /// Sequence to sequence: the targets, [rows, target_length]. -100 marks no label.
  std::vector<std::int64_t> labels;
  /// Regression: [rows]. Multi-label: [rows, classes], each 0 or 1.
  std::vector<float> targets;
  /// The number of terms in the loss; a causal model predicts no row's first token.
  std::int64_t loss_terms = 0;
  /// Real tokens.
  std::int64_t tokens = 0;
  /// Where rows are vectors: [rows, length, feature_count], padded with 0. A vector counts as a token.
  std::vector<float> features;
  std::int64_t feature_count = 0;
  std::int64_t target_length = 0;
};

}  // namespace shardrun::data
