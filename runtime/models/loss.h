#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/config/task.h"
#include "runtime/models/model.h"

namespace shardrun::models {

struct LabelledTokens {
  /// Among the batch's rows x length tokens, those that predict a label.
  std::vector<std::int64_t> positions;
  std::vector<std::int64_t> labels;
};

/// Empty unless the task is a language model's. In a causal one, a position predicts the label after it.
LabelledTokens labelled_tokens(const data::Batch& batch, config::Task task);

/// The cross-entropy of `logits`, a row for each label. The backward pass overwrites them.
Output classification_loss(const at::Tensor& logits, std::span<const std::int64_t> labels, bool training);

/// The squared error of `predictions`, an element for each target.
Output regression_loss(const at::Tensor& predictions, std::span<const float> targets, bool training = true);

}  // namespace shardrun::models
