#include "worker/train/divergence.h"

#include <cmath>
#include <span>

#include <c10/core/GradMode.h>

#include "runtime/base/error.h"
#include "worker/train/checkpoints/run_record.h"
#include "worker/train/gradient_step.h"

namespace shardrun::worker {

bool gives_finite_loss(TrainingRank& rank, std::int64_t step) {
  const c10::NoGradGuard no_grad;
  const std::vector<MicroBatch> mine = micro_batches(rank.workload, step, rank.index(), rank.world_size());
  double loss = 0;
  if (!mine.empty())
    loss = rank.workload.model->forward(mine[0].batch, /*training=*/false).loss_sum.item<double>();
  rank.engine->end_forward();
  rank.collectives->all_reduce(std::span(&loss, 1), comm::Reduction::kSum);
  return std::isfinite(loss);
}

void abandon_weights(TrainingRank& rank, const std::string& symptom) {
  const std::int64_t step = rank.checkpoints->set_aside_diverged();
  std::string advice;
  if (step > 0) {
    advice = fmt::format(". The last good checkpoint, checkpoint-{}, is kept to continue from", step);
    if (const char* key = start_key(rank.job())) advice += fmt::format("; for that, also remove {}", key);
  }
  // Not an ordinary Error, since a restart would only diverge again.
  throw InputError("{}{}", symptom, advice);
}

}  // namespace shardrun::worker
