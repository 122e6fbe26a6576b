#include "worker/train/memory_plan.h"

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include <fmt/format.h>

#include "runtime/base/error.h"
#include "runtime/base/host_memory.h"
#include "runtime/base/text.h"
#include "worker/train/optimizer_groups.h"
#include "worker/train/workload.h"

namespace shardrun::worker {
namespace {

using config::Offload;
using zero::Bytes;

/// Code that only training touches, and the math libraries' scratch space; measured on a CPU.
constexpr std::int64_t kTrainingCodeBytes = 40'000'000;
/// An allowance for CUDA's context, and for the kernels and workspaces of cuBLAS and cuDNN.
constexpr std::int64_t kGpuContextBytes = 1'000'000'000;
constexpr std::int64_t kMebibyte = 1 << 20;
/// No host has this much local disk for each of its ranks.
constexpr std::int64_t kMostDiskBytes = 100'000'000'000'000;
/// Far beyond any cluster, and small enough that sums of a few multiples fit 64 bits.
constexpr std::int64_t kMostParameters = 1'000'000'000'000'000;
constexpr std::int64_t kMostActivationBytes = 10'000'000'000'000'000;

/// NCCL has buffers for each channel of each connection: the ring's, and one to each peer of a host. This is
/// for eight GPUs on NVLink; PCIe gets far fewer channels.
std::int64_t nccl_bytes(int world_size) {
  constexpr std::int64_t kChannels = 32;
  // Those of three protocols to receive, and a page to send.
  constexpr std::int64_t kChannelBytes = (10 + 2) * kMebibyte;
  return world_size == 1 ? 0 : std::min(world_size, 8) * kChannels * kChannelBytes;
}

/// What PyTorch's allocator holds beyond its tensors. Each stream has pools of its own, which grow by 2 and
/// 20 MiB; and blocks that come and go leave gaps, which are taken to be a tenth of them.
std::int64_t allocator_slack(const Choice& choice) {
  constexpr std::int64_t kStreams = 3;
  return kStreams * (2 + 20) * kMebibyte + (choice.buffers.device + choice.activations.device) / 10;
}

bool same_choice(const config::ZeroConfig& a, const config::ZeroConfig& b) {
  return a.stage == b.stage && a.offload_optimizer == b.offload_optimizer &&
         a.offload_param == b.offload_param;
}

std::vector<config::ZeroConfig> alternatives(const config::ZeroConfig& own) {
  std::vector<config::ZeroConfig> result;
  for (int stage = 0; stage <= 3; ++stage) {
    for (const Offload optimizer : {Offload::kNone, Offload::kCpu, Offload::kNvme}) {
      for (const Offload param : {Offload::kNone, Offload::kCpu, Offload::kNvme}) {
        const bool useful = (stage > 0 || optimizer == Offload::kNone) &&
                            (param == Offload::kNone || (stage == 3 && param == optimizer));
        config::ZeroConfig zero = own;
        zero.stage = stage;
        zero.offload_optimizer = optimizer;
        zero.offload_param = param;
        if (useful || same_choice(zero, own)) result.push_back(std::move(zero));
      }
    }
  }
  return result;
}

/// Lower is faster. Offload costs more than any stage. Stage 1 reduces once per step and stage 2 once per
/// pass, stage 0 updates everything on every rank, and stage 3 gathers in every pass.
auto cost(const config::ZeroConfig& zero, bool accumulates) {
  const int by_stage[] = {2, accumulates ? 0 : 1, accumulates ? 1 : 0, 3};
  return std::tuple(std::max(zero.offload_optimizer, zero.offload_param), zero.offload_param,
                    by_stage[zero.stage]);
}

bool within(const Bytes& bytes, const Capacity& capacity, const Bytes& left_free = {}) {
  const auto fits = [&](std::int64_t needed, std::optional<std::int64_t> room) {
    return !room || needed <= *room;
  };
  return fits(bytes.device + left_free.device, capacity.device_bytes) &&
         fits(bytes.host + left_free.host, capacity.host_bytes) && bytes.disk <= kMostDiskBytes;
}

void check_parameter_count(const models::Model& model) {
  double numel = 0;
  for (const models::Parameter& parameter : model.parameters())
    numel += static_cast<double>(parameter.tensor.numel());
  if (numel <= static_cast<double>(kMostParameters)) return;
  throw InputError(
      "the model has {:.3g} parameters, which cannot fit in any memory; check the sizes in its config.json",
      numel);
}

/// Models count in 64 bits. So the batch is doubled up to its size, and refused before a count could wrap.
std::int64_t batch_bytes(const Workload& workload, std::int64_t rows, std::int64_t length, bool training) {
  std::int64_t some_rows = 1;
  // A graph is measured in a trial run, which not every length may fit.
  std::int64_t some_length = workload.graph ? length : 1;
  while (true) {
    const std::int64_t bytes = workload.model->activation_bytes(some_rows, some_length, training);
    if (bytes > kMostActivationBytes) {
      throw InputError(
          "a batch of {} rows of {} tokens needs more than {} for its activations, which cannot fit in any "
          "memory; check the model's sizes, the batch size and the rows' length",
          rows, length, format_bytes(kMostActivationBytes));
    }
    if (some_length < length) {
      some_length = std::min(2 * some_length, length);
    } else if (some_rows < rows) {
      some_rows = std::min(2 * some_rows, rows);
    } else {
      return bytes;
    }
  }
}

std::int64_t activation_bytes(const Workload& workload) {
  const auto peak = [&](const std::unique_ptr<data::Dataset>& dataset, std::int64_t rows, bool training) {
    const bool has_rows = dataset && dataset->size() > 0;
    return has_rows ? batch_bytes(workload, std::min(rows, dataset->size()), dataset->max_length(), training)
                    : 0;
  };
  const config::BatchConfig& batch = workload.job.batch;
  if (const std::int64_t length = workload.data.assumed_length; length > 0) {
    const bool evaluates = workload.job.data.validation_split_percentage > 0;
    return std::max(batch_bytes(workload, std::min(batch.micro, batch.global), length, true),
                    evaluates ? batch_bytes(workload, batch.eval, length, false) : 0);
  }
  return std::max(peak(workload.data.train, std::min(batch.micro, batch.global), true),
                  std::max(peak(workload.data.validation, batch.eval, false),
                           peak(workload.data.test, batch.eval, false)));
}

Choice predict_choice(const Workload& workload, const config::ZeroConfig& zero, int world_size,
                      const Capacity& capacity, std::int64_t resident, std::int64_t activations) {
  config::EngineConfig engine = workload.job.engine;
  engine.zero = zero;
  const zero::Footprint footprint =
      zero::footprint(engine_parameters(workload), engine, world_size, capacity.on_gpu);

  Choice choice{.zero = zero,
                .state = footprint.state,
                .buffers = footprint.buffers,
                .activations = {.device = activations},
                .process = {.host = resident + kTrainingCodeBytes}};
  // The largest parameter is the embedding. Only a language model's head needs it while the activations live.
  const config::Task task = workload.data.task;
  const bool has_head = task == config::Task::kCausalLm || task == config::Task::kMaskedLm;
  choice.buffers.device +=
      std::max<std::int64_t>(0, footprint.largest_parameter - (has_head ? 0 : choice.activations.device));
  choice.buffers.device = std::max(choice.buffers.device, footprint.update - choice.activations.device);
  if (capacity.on_gpu)
    choice.process.device = kGpuContextBytes + nccl_bytes(world_size) + allocator_slack(choice);

  for (Bytes* item : {&choice.state, &choice.buffers, &choice.activations, &choice.process}) {
    if (!capacity.on_gpu) item->host += std::exchange(item->device, 0);
    choice.total.device += item->device;
    choice.total.host += item->host;
    choice.total.disk += item->disk;
  }
  choice.fits = within(choice.total, capacity, headroom(capacity));
  return choice;
}

std::string amounts(const Bytes& bytes, bool on_gpu) {
  const std::string host = format_bytes(bytes.host) + " of host memory";
  return on_gpu ? fmt::format("{} on its GPU and {}", format_bytes(bytes.device), host) : host;
}

}  // namespace

Bytes headroom(const Capacity& capacity) {
  return {.device = capacity.device_bytes.value_or(0) / 100 * kHeadroomPercent,
          .host = capacity.host_bytes.value_or(0) / 100 * kHeadroomPercent};
}

Capacity capacity_here(int ranks, std::optional<std::int64_t> gpu_bytes) {
  return {.on_gpu = gpu_bytes.has_value(), .device_bytes = gpu_bytes, .host_bytes = memory_limit(ranks)};
}

MemoryPlan plan_memory(const Workload& workload, int world_size, const Capacity& capacity) {
  const config::Job& job = workload.job;
  const bool accumulates = job.batch.global > job.batch.micro * world_size;
  const std::int64_t resident = resident_bytes();
  check_parameter_count(*workload.model);
  const std::int64_t activations = activation_bytes(workload);
  const config::ZeroConfig& own = job.engine.zero;

  MemoryPlan plan{.world_size = world_size, .capacity = capacity};
  if (const hosted::Model* model = workload.hosted_model(); model && !model->trace_failure().empty()) {
    plan.guess = fmt::format(
        "the activations are those of a usual transformer of this width and depth, and may be far off, since "
        "the model cannot be traced without its weights ({})",
        model->trace_failure());
  }
  for (const config::ZeroConfig& zero : alternatives(own)) {
    const std::size_t index = plan.choices.size();
    const Choice& choice = plan.choices.emplace_back(
        predict_choice(workload, zero, world_size, capacity, resident, activations));
    if (same_choice(zero, own)) plan.of_job = index;
    if (choice.fits &&
        (!plan.fastest || cost(zero, accumulates) < cost(plan.choices[*plan.fastest].zero, accumulates))) {
      plan.fastest = index;
    }
  }
  return plan;
}

bool plainly_too_large(const MemoryPlan& plan) {
  const Choice& choice = plan.choices[plan.of_job];
  // The activations are those of the longest row, which a short run may never meet, and the process's
  // code is shared between workers.
  const Bytes certain{.device = choice.state.device + choice.activations.device / 2,
                      .host = choice.state.host + choice.activations.host / 2,
                      .disk = choice.state.disk};
  return !within(certain, plan.capacity);
}

std::string_view name_of(Offload offload) {
  return offload == Offload::kNone ? "none" : offload == Offload::kCpu ? "cpu" : "nvme";
}

std::string table(const MemoryPlan& plan) {
  const bool on_gpu = plan.capacity.on_gpu;
  const auto line = [&](const auto& stage, std::string_view optimizer, std::string_view param,
                        const std::array<std::string, 7>& cells, std::string_view remark) {
    std::string text = fmt::format("{:>5}  {:<9}  {:<5}", stage, optimizer, param);
    for (std::size_t i = 0; i < cells.size(); ++i) {
      if (on_gpu || i != 5) text += fmt::format("{:>{}}", cells[i], i == 2 ? 13 : 10);
    }
    return text + (remark.empty() ? "" : " ") + std::string(remark);
  };
  const auto main_part = [&](const Bytes& bytes) { return format_bytes(on_gpu ? bytes.device : bytes.host); };

  std::string text =
      fmt::format("{:7}{:<18}{} per rank\n", "", "offload of", on_gpu ? "GPU memory" : "memory");
  text += line("stage", "optimizer", "param",
               {"state", "buffers", "activations", "process", "total", "host", "disk"}, "");
  for (std::size_t i = 0; i < plan.choices.size(); ++i) {
    const Choice& choice = plan.choices[i];
    const std::string remark =
        fmt::format("{}{}{}", i == plan.of_job ? " <- this job" : "", i == plan.fastest ? " (fastest)" : "",
                    choice.fits                           ? ""
                    : within(choice.total, plan.capacity) ? " (too tight)"
                                                          : " (too large)");
    text += "\n" + line(choice.zero.stage, name_of(choice.zero.offload_optimizer),
                        name_of(choice.zero.offload_param),
                        {main_part(choice.state), main_part(choice.buffers), main_part(choice.activations),
                         main_part(choice.process), main_part(choice.total), format_bytes(choice.total.host),
                         choice.total.disk > 0 ? format_bytes(choice.total.disk) : "-"},
                        remark);
  }
  return text;
}

std::string ranks_of(const MemoryPlan& plan) {
  return fmt::format("{} {} rank{}", plan.world_size, plan.capacity.on_gpu ? "GPU" : "CPU",
                     plan.world_size == 1 ? "" : "s");
}

std::string flags_for(const Choice& choice, const MemoryPlan& plan) {
  const config::ZeroConfig& own = plan.choices[plan.of_job].zero;
  std::string flags = fmt::format("--zero_stage {}", choice.zero.stage);
  const auto add = [&](std::string_view flag, Offload wanted, Offload given) {
    if (wanted != Offload::kNone || wanted != given) flags += fmt::format(" {} {}", flag, name_of(wanted));
  };
  add("--offload_optimizer", choice.zero.offload_optimizer, own.offload_optimizer);
  add("--offload_param", choice.zero.offload_param, own.offload_param);
  return flags;
}

std::string needs(const MemoryPlan& plan) {
  const Capacity& capacity = plan.capacity;
  std::string text = "each rank needs about " + amounts(plan.choices[plan.of_job].total, capacity.on_gpu);
  if (capacity.lacks_device_size()) return text + "; give --device_memory to see what fits";
  const Bytes room{.device = capacity.device_bytes.value_or(0), .host = capacity.host_bytes.value_or(0)};
  return text + ", and has " + amounts(room, capacity.on_gpu);
}

std::string verdict(const MemoryPlan& plan) {
  if (plan.capacity.lacks_device_size()) return needs(plan);
  if (!plan.fastest) {
    return needs(plan) +
           ". No choice fits: use more ranks, a smaller batch, gradient_checkpointing or optim adamw_8bit";
  }
  return needs(plan) + ". The fastest choice that fits is " + flags_for(plan.choices[*plan.fastest], plan);
}

}  // namespace shardrun::worker
