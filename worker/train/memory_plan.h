#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/config/engine_config.h"
#include "runtime/zero/footprint.h"

namespace shardrun::worker {

struct Workload;

/// The memory that one rank may use.
struct Capacity {
  bool on_gpu = false;
  /// Unset: not known. Without a GPU only the host's counts.
  std::optional<std::int64_t> device_bytes;
  std::optional<std::int64_t> host_bytes;

  bool lacks_device_size() const { return on_gpu && !device_bytes; }
};

/// The share of each memory that a job must leave free to count as fitting. It covers the error of the
/// estimate, the allowances for CUDA and NCCL among it, and whatever else runs on the host.
inline constexpr std::int64_t kHeadroomPercent = 10;

/// That share in bytes; 0 of a memory whose size is not known.
zero::Bytes headroom(const Capacity& capacity);

/// This host's, when `ranks` workers share it and each has a GPU of `gpu_bytes`, if any.
Capacity capacity_here(int ranks, std::optional<std::int64_t> gpu_bytes);

/// The predicted peak of one rank, for one stage and offload choice. Without a GPU all of it is on the host.
struct Choice {
  config::ZeroConfig zero;
  zero::Bytes state;
  zero::Bytes buffers;
  zero::Bytes activations;
  /// Code and the data set; on a GPU, all that is not a tensor.
  zero::Bytes process;
  zero::Bytes total;
  /// With the headroom left free.
  bool fits = true;
};

struct MemoryPlan {
  int world_size = 1;
  Capacity capacity;
  std::vector<Choice> choices;
  /// Index the choices.
  std::size_t of_job = 0;
  std::optional<std::size_t> fastest;
  /// Empty unless the activations are a guess. Then it says so, and why.
  std::string guess;
};

/// Call it before the engine exists, since it measures this process.
MemoryPlan plan_memory(const Workload& workload, int world_size, const Capacity& capacity);

/// Whether the job's own choice is over the capacity by more than the estimate could be wrong.
bool plainly_too_large(const MemoryPlan& plan);

std::string_view name_of(config::Offload offload);
/// "2 GPU ranks".
std::string ranks_of(const MemoryPlan& plan);
/// The flags that turn the job's own choice into `choice`.
std::string flags_for(const Choice& choice, const MemoryPlan& plan);
/// "each rank needs about ..., and has ...", for the job's own choice.
std::string needs(const MemoryPlan& plan);
/// Every choice, one to a line.
std::string table(const MemoryPlan& plan);
/// One sentence: what the job needs, and what to use instead if that is too much.
std::string verdict(const MemoryPlan& plan);

}  // namespace shardrun::worker
