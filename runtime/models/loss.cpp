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

Output task_loss(config::Task task, const at::Tensor& logits, const data::Batch& batch,
                 const LabelledTokens& tokens, bool training) {
  if (task == config::Task::kRegression) {
    const at::Tensor targets = upload(batch.targets, logits.device());
    return {.loss_sum = logits.reshape_as(targets).to(c10::kFloat).sub(targets).square().sum(),
            .logits = training ? at::Tensor() : logits.reshape({-1, 1})};
  }
  const at::Tensor labels =
      upload(task == config::Task::kClassification ? batch.labels : tokens.labels, logits.device());
  const at::Tensor loss = ops::cross_entropy_sum(logits, labels);
  if (training) return {.loss_sum = loss};
  return {.loss_sum = loss, .correct = logits.argmax(1).eq(labels).sum(), .logits = logits};
}

}  // namespace shardrun::models
