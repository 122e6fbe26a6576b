#include "worker/train/plan_advice.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "runtime/base/error.h"
#include "runtime/config/hyperparameters.h"
#include "worker/train/workload.h"

namespace shardrun::worker {
namespace {

using Flags = std::optional<std::string>;

enum class Offloading { kAllowed, kNone };

bool is_8_bit(const kernels::Optimizer& optimizer) { return optimizer.method == kernels::Method::kQuantised; }

/// The flags for the fastest choice that fits, if there is one.
Flags best_flags(const MemoryPlan& plan, Offloading offloading) {
  if (!plan.fastest) return std::nullopt;
  const Choice& choice = plan.choices[*plan.fastest];
  const bool offloads =
      std::max(choice.zero.offload_optimizer, choice.zero.offload_param) != config::Offload::kNone;
  if (offloads && offloading == Offloading::kNone) return std::nullopt;
  const bool needs_path = choice.state.disk > 0 && choice.zero.optimizer_nvme_path.empty();
  return flags_for(choice, plan) + (needs_path ? " --nvme_path FOLDER" : "");
}

/// Plans the workload as it now is. With 8-bit AdamW in bf16, it also tries gradient sums in bf16.
Flags flags_for_state(Workload& workload, const MemoryPlan& plan, Offloading offloading) {
  config::EngineConfig& engine = workload.job.engine;
  const auto attempt = [&] {
    return best_flags(plan_memory(workload, plan.world_size, plan.capacity), offloading);
  };
  const bool may_narrow =
      engine.precision == config::Precision::kBf16 && is_8_bit(config::optimizer_of(engine.optimizer.kind));
  if (!may_narrow) return attempt();
  // A smaller batch may end the automatic choice of bf16, so advice that needs it always names it.
  const bool given = std::exchange(engine.zero.bf16_sums, false);
  const auto restore = c10::make_scope_exit([&] { engine.zero.bf16_sums = given; });
  if (Flags flags = attempt()) return flags;
  engine.zero.bf16_sums = true;
  const Flags flags = attempt();
  return flags ? Flags(*flags + " --gradient_sums bf16") : flags;
}

/// Tries gradient checkpointing, and then ever smaller batches with it.
Flags flags_for_fewer_activations(Workload& workload, const MemoryPlan& plan, Offloading offloading) {
  std::unique_ptr<models::Model> model;
  try {
    model = std::exchange(workload.model,
                          workload.build_model(plan.capacity.on_gpu ? c10::kMeta : c10::kCPU, true));
  } catch (const InputError&) {
    // Not every model has gradient checkpointing.
    return std::nullopt;
  }
  config::BatchConfig& batch = workload.job.batch;
  const config::BatchConfig given = batch;
  Flags flags;
  for (std::int64_t rows = std::max(batch.micro, batch.eval); rows > 0 && !flags; rows /= 2) {
    batch.micro = std::min(given.micro, rows);
    batch.eval = std::min(given.eval, rows);
    flags = flags_for_state(workload, plan, offloading);
  }
  if (flags && !workload.job.model.gradient_checkpointing) *flags += " --gradient_checkpointing";
  if (flags && batch.micro < given.micro)
    *flags += fmt::format(" --per_device_train_batch_size {}", batch.micro);
  if (flags && batch.eval < given.eval) *flags += fmt::format(" --per_device_eval_batch_size {}", batch.eval);
  workload.model = std::move(model);
  batch = given;
  return flags;
}

Flags flags_without_offload(Workload& workload, const MemoryPlan& plan) {
  const Flags flags = flags_for_state(workload, plan, Offloading::kNone);
  return flags ? flags : flags_for_fewer_activations(workload, plan, Offloading::kNone);
}

std::string flags_with_8_bits(Workload& workload, const MemoryPlan& plan) {
  config::OptimizerKind& kind = workload.job.engine.optimizer.kind;
  // A DeepSpeed file's optimizer cannot be replaced by a flag.
  if (kind != config::OptimizerKind::kAdam || workload.job.decay_all_parameters) return "";
  const std::vector<kernels::Optimizer>& all = kernels::optimizers();
  kind = static_cast<config::OptimizerKind>(std::ranges::find_if(all, is_8_bit) - all.begin());
  const Flags flags = flags_without_offload(workload, plan);
  kind = config::OptimizerKind::kAdam;
  return flags ? "--optim adamw_8bit " + *flags : "";
}

}  // namespace

Advice advise(Workload& workload, const MemoryPlan& plan) {
  const Choice& own = plan.choices[plan.of_job];
  const std::string where = fmt::format("on {} with {}", ranks_of(plan), flags_for(own, plan));
  if (plan.capacity.lacks_device_size()) return {"Give --device_memory to see whether the job fits " + where};
  if (own.fits) return {"The job fits " + where};

  Flags flags = best_flags(plan, Offloading::kNone);
  Advice advice;
  if (!flags) {
    const Flags on_device = flags_without_offload(workload, plan);
    if (!on_device) advice.with_8_bits = flags_with_8_bits(workload, plan);
    // Whoever chooses 8-bit moments wants the state to stay on the device.
    if (is_8_bit(config::optimizer_of(workload.job.engine.optimizer.kind))) flags = on_device;
  }
  if (!flags) flags = best_flags(plan, Offloading::kAllowed);
  if (!flags) flags = flags_for_fewer_activations(workload, plan, Offloading::kAllowed);
  advice.answer =
      fmt::format("The job does not fit {}. {}", where,
                  flags ? "It fits with " + *flags : "It needs more memory for each rank, or shorter rows");
  return advice;
}

}  // namespace shardrun::worker
