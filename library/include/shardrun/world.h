#pragma once

#include <chrono>
#include <optional>

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

namespace c10d {
class Store;
}

namespace shardrun {

/// This process among the job's.
struct World {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  c10::Device device = c10::kCPU;
};

struct JoinOptions {
  /// By default: RANK and WORLD_SIZE, or one process on its own.
  std::optional<int> rank;
  std::optional<int> size;
  /// By default: the GPU numbered LOCAL_RANK, or without GPUs the CPU.
  std::optional<c10::Device> device;
  /// How long a rank waits for the others.
  std::chrono::seconds timeout{1800};
};

/// Connects to the other ranks: through the coordinator under `shardrun run`, and otherwise through PyTorch's
/// store at MASTER_ADDR and MASTER_PORT. The first Engine does it with the defaults. Only the first call
/// has an effect. A process that then exits with status 0 first serves the others until they exit too.
const World& join(const JoinOptions& options = {});

/// The same, with a store that the ranks already share in place of the one at MASTER_ADDR.
const World& join(const c10::intrusive_ptr<c10d::Store>& store, const JoinOptions& options = {});

/// Blocks until every rank has called it, and meanwhile serves those that still need parameters. The
/// collectives of c10d do the same by themselves; call this before waiting for a rank in any other way.
void barrier();

}  // namespace shardrun
