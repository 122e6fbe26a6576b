#include "worker/train/gradient_step.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include <ATen/ops/zeros.h>

#include "runtime/base/profile.h"
#include "runtime/base/seeds.h"
#include "worker/rank/device.h"

namespace shardrun::worker {
namespace {

std::int64_t token_pairs(const data::Batch& batch) {
  if (batch.attention_mask.empty()) return batch.rows * batch.length * batch.length;
  std::int64_t pairs = 0;
  for (auto row = batch.attention_mask.begin(); row != batch.attention_mask.end(); row += batch.length) {
    const std::int64_t tokens = std::reduce(row, row + batch.length);
    pairs += tokens * tokens;
  }
  return pairs;
}

}  // namespace

std::vector<MicroBatch> micro_batches(Workload& workload, std::int64_t step, int first, int stride) {
  const profile::Span span(profile::Part::kData, "batches");
  const std::vector<std::int64_t> rows = workload.sampler->rows_of(step);
  const std::int64_t size = workload.job.batch.micro;
  const std::uint64_t seed = workload.job.seed;
  std::vector<MicroBatch> result;
  for (std::int64_t j = first; j * size < std::ssize(rows); j += stride) {
    const auto part = std::span(rows).subspan(j * size, std::min(size, std::ssize(rows) - j * size));
    data::Batch batch = workload.data.train->batch(part, derive_seed(seed, "masking", step, j));
    std::uint64_t dropout_seed = derive_seed(seed, "dropout", step, j);
    if (!workload.hosted) {
      result.push_back({.batch = std::move(batch), .dropout_seed = dropout_seed});
      continue;
    }
    for (data::Batch& group : workload.hosted_model()->split(std::move(batch))) {
      result.push_back({.batch = std::move(group), .dropout_seed = dropout_seed});
      dropout_seed = mix(dropout_seed);
    }
  }
  return result;
}

StepTotals compute_gradient(TrainingRank& rank, std::int64_t step) {
  rank.control.enter(Phase::kData, step);
  const std::vector<MicroBatch> mine = micro_batches(rank.workload, step, rank.index(), rank.world_size());
  // Rank 0 has the most micro-batches, so it says how many passes there are.
  std::array<std::int64_t, 4> sums{rank.leads() ? std::ssize(mine) : 0};
  auto& [passes, loss_terms, tokens, pairs] = sums;
  for (const MicroBatch& micro : mine) {
    loss_terms += micro.batch.loss_terms;
    tokens += micro.batch.tokens;
    pairs += token_pairs(micro.batch);
  }
  rank.collectives->all_reduce(std::span(sums), comm::Reduction::kSum);
  // Each rank splits its packed batches in its own way.
  if (rank.workload.hosted && rank.job().data.packing) {
    passes = std::ssize(mine);
    rank.collectives->all_reduce(std::span(&passes, 1), comm::Reduction::kMax);
  }
  const double weight = 1.0 / static_cast<double>(std::max<std::int64_t>(loss_terms, 1));
  rank.workload.model->expect_loss_weight(weight * rank.engine->counters().loss_scaler.scale);

  const at::Tensor loss_sum = at::zeros({}, at::TensorOptions(at::kDouble).device(rank.device));
  for (std::int64_t pass = 0; pass < passes; ++pass) {
    rank.control.enter(Phase::kForward, step);
    at::Tensor loss;
    if (pass < std::ssize(mine)) {
      const profile::Span span(profile::Part::kCompute, "forward");
      seed_dropout(rank.device, mine[pass].dropout_seed);
      loss = rank.workload.model->forward(mine[pass].batch, /*training=*/true).loss_sum;
      loss_sum.add_(loss.detach());
    }
    rank.control.enter(Phase::kBackward, step);
    const profile::Span span(profile::Part::kCompute, "backward");
    rank.engine->backward(loss, weight, /*last_of_step=*/pass == passes - 1);
  }

  return {.loss = PendingLoss(loss_sum, weight),
          .loss_terms = loss_terms,
          .tokens = tokens,
          .token_pairs = pairs};
}

}  // namespace shardrun::worker
