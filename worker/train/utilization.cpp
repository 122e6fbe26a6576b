#include "worker/train/utilization.h"

#include "runtime/base/gpu_peaks.h"
#include "runtime/ops/gpu.h"

namespace shardrun::worker {

Utilization::Utilization(const TrainingRank& rank) {
  if (rank.device.is_cpu() || !rank.leads() || !rank.workload.data.train) return;
  const std::optional<GpuPeaks> peaks = gpu_peaks(ops::gpu_properties(rank.device).name);
  if (!peaks) return;
  const double in_32_bits = rank.job().tf32 ? peaks->tf32 : peaks->fp32;
  const bool is_fp32 = rank.job().engine.precision == config::Precision::kFp32;
  peak_ = 1e12 * (is_fp32 ? in_32_bits : peaks->in_16_bits) * rank.world_size();
  arithmetic_ = rank.workload.model->arithmetic(rank.workload.data.train->max_length());
}

std::optional<double> Utilization::ideal_seconds(const StepTotals& step) const {
  if (!peak_) return std::nullopt;
  const double flops = arithmetic_.per_token * step.tokens + arithmetic_.per_loss_term * step.loss_terms +
                       arithmetic_.per_token_pair * step.token_pairs;
  return flops / *peak_;
}

}  // namespace shardrun::worker
