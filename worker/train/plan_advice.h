#pragma once

#include <string>

#include "worker/train/memory_plan.h"

namespace shardrun::worker {

struct Advice {
  /// The sentence that says whether the job fits, and if not, which flags would make it fit.
  std::string answer;
  /// For a job with AdamW that fits with offload or not at all: the flags with which 8-bit AdamW needs no
  /// offload. Otherwise it is empty.
  std::string with_8_bits;
};

/// Tries other settings on the workload, and leaves it as it was.
Advice advise(Workload& workload, const MemoryPlan& plan);

}  // namespace shardrun::worker
