#pragma once

#include <cstdint>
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

/// The squared error in regression, and otherwise the cross-entropy, whose backward pass overwrites `logits`.
/// They have a row for each of a language model's labelled `tokens`, or else for each row of the batch.
Output task_loss(config::Task task, const at::Tensor& logits, const data::Batch& batch,
                 const LabelledTokens& tokens, bool training);

}  // namespace shardrun::models
