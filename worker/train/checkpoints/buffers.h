#pragma once

#include <string>
#include <vector>

#include "runtime/checkpoint/reader.h"
#include "worker/rank/checkpoint_writer.h"
#include "worker/train/workload.h"

/// A model of transformers may have buffers in its state_dict, such as a router's bias or running statistics.
/// The engine does not hold them. Rank 0's go into checkpoints and exports, as fp32.
namespace shardrun::worker {

void save_buffers(const Workload& run, bool leads, Save& save);
void restore_buffers(const Workload& run, const checkpoint::Reader& checkpoint);

/// For a checkpoint without an adapter: the export's plan, by which they stay in fp32 under any --dtype.
std::string plan_with_buffers(const Workload& run);

/// Adds them to what rank 0 exports.
void export_buffers(const Workload& run, std::vector<StateRange>& owned, StateReader& read);

}  // namespace shardrun::worker
