#include "worker/train/disk_plan.h"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "runtime/base/text.h"
#include "runtime/onnx/trainable_graph.h"
#include "worker/train/optimizer_groups.h"
#include "worker/train/workload.h"

namespace shardrun::worker {
namespace {

using config::Interval;

/// How often something is due in the job, counting the last step. Unset if the job's length is not known.
std::optional<std::int64_t> times_due(const Workload& workload, Interval interval, double steps) {
  if (interval == Interval::kNever) return 0;
  const auto total = static_cast<double>(workload.total_steps);
  if (total == 0 || (interval == Interval::kEpoch && !workload.sampler)) return std::nullopt;
  if (interval == Interval::kEpoch) steps = static_cast<double>(workload.sampler->steps_per_epoch());
  return std::llround(std::ceil(total / (steps < 1 ? std::ceil(steps * total) : steps)));
}

std::optional<std::int64_t> checkpoints_kept(const Workload& workload) {
  const config::Job& job = workload.job;
  // At worst, each evaluation is the best so far.
  const auto saves = job.save.strategy == Interval::kBest
                         ? times_due(workload, job.eval_strategy, job.eval_steps)
                         : times_due(workload, job.save.strategy, job.save.steps);
  if (job.save.total_limit == 0) return saves;
  // The best checkpoint does not displace the newest.
  const std::int64_t limit = std::max<std::int64_t>(job.save.total_limit, job.best.metric.empty() ? 1 : 2);
  return std::min(saves.value_or(limit), limit);
}

}  // namespace

DiskPlan plan_disk(const Workload& workload, const Notify& notify) {
  const config::Job& job = workload.job;
  if (job.data.train_file.empty()) return {.checkpoints_kept = 0, .kept_bytes = 0, .peak_bytes = 0};
  std::int64_t other_files = workload.graph ? std::ssize(workload.graph->skeleton()) : 0;
  for (const auto& [name, content] : attachments_of(workload, notify)) other_files += std::ssize(content);
  std::int64_t numel = 0;
  for (const ParameterShape& tensor : saved_shapes(workload)) numel += tensor.numel();
  std::int64_t moment_bytes = 0;
  for (const zero::Parameter& parameter : engine_parameters(workload)) {
    if (!parameter.frozen())
      moment_bytes += 4 * parameter.numel() * std::ssize(moment_names(workload, parameter));
  }
  DiskPlan plan{.checkpoint_bytes = 4 * numel + moment_bytes + other_files,
                .export_bytes = (job.export_dtype == config::Precision::kFp32 ? 4 : 2) * numel + other_files,
                .checkpoints_kept = checkpoints_kept(workload)};
  if (!plan.checkpoints_kept) return plan;

  // In floating point, since an absurd job's product may not fit 64 bits.
  const auto with = [](std::int64_t bytes, std::int64_t count, std::int64_t each) {
    const double sum = static_cast<double>(bytes) + static_cast<double>(count) * static_cast<double>(each);
    return static_cast<std::int64_t>(std::min(sum, 9e18));
  };
  const std::int64_t kept = *plan.checkpoints_kept;
  const std::int64_t older_bytes = plan.checkpoint_bytes - (job.save.only_model ? moment_bytes : 0);
  plan.kept_bytes =
      kept == 0 ? plan.export_bytes : with(plan.export_bytes + plan.checkpoint_bytes, kept - 1, older_bytes);
  // A checkpoint is pruned only after a later one is whole. The newest save by the clock, and the best
  // checkpoint if it falls between scheduled saves, come on top.
  const bool by_clock = job.save.seconds > 0;
  const bool prunes = kept > 0 ? job.save.total_limit > 0 || job.save.only_model : by_clock;
  const int extra = (prunes ? 1 : 0) + (by_clock ? 1 : 0) + (job.best.load_at_end ? 1 : 0);
  plan.peak_bytes = with(*plan.kept_bytes, extra, plan.checkpoint_bytes);
  return plan;
}

std::string describe(const DiskPlan& plan) {
  if (plan.checkpoint_bytes == 0) return "the job trains nothing, so it saves no checkpoint and no model";
  const std::string sizes = fmt::format("a checkpoint takes {}, and the exported model {}",
                                        format_bytes(plan.checkpoint_bytes), format_bytes(plan.export_bytes));
  if (!plan.kept_bytes) return sizes + ". Every checkpoint is kept; set save_total_limit to bound the total";
  return fmt::format("{}. With {} checkpoint{} the job keeps {}, and needs up to {} while it runs", sizes,
                     *plan.checkpoints_kept, plan.checkpoints_kept == 1 ? "" : "s",
                     format_bytes(*plan.kept_bytes), format_bytes(*plan.peak_bytes));
}

}  // namespace shardrun::worker
