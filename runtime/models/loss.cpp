#include "runtime/models/loss.h"

#include "runtime/models/block.h"
#include "runtime/ops/cross_entropy.h"

namespace shardrun::models {

LabelledTokens labelled_tokens(const data::Batch& batch, config::Task task) {
  LabelledTokens found;
  if (task != config::Task::kCausalLm && task != config::Task::kMaskedLm) return found;
  const std::int64_t shift = task == config::Task::kCausalLm ? 1 : 0;
  for (std::int64_t i = 0; i < std::ssize(batch.labels); ++i) {
    if (i % batch.length < shift || batch.labels[i] == ops::kIgnoredLabel) continue;
    found.positions.push_back(i - shift);
    found.labels.push_back(batch.labels[i]);
  }
  return found;
}

Output classification_loss(const at::Tensor& logits, std::span<const std::int64_t> labels, bool training) {
  const at::Tensor expected = upload(labels, logits.device());
  const at::Tensor loss = ops::cross_entropy_sum(logits, expected);
  if (training) return {.loss_sum = loss};
  return {.loss_sum = loss, .correct = logits.argmax(1).eq(expected).sum(), .logits = logits};
}

Output regression_loss(const at::Tensor& predictions, std::span<const float> targets, bool training) {
  const at::Tensor expected = upload(targets, predictions.device());
  return {.loss_sum = predictions.reshape_as(expected).to(c10::kFloat).sub(expected).square().sum(),
          .logits = training ? at::Tensor() : predictions.reshape({-1, 1})};
}

}  // namespace shardrun::models
