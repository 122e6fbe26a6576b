#pragma once

#include "runtime/checkpoint/manifest.h"
#include "worker/train/workload.h"

namespace shardrun::worker {

/// What checkpoints and exports hold beside the weights, by file name: config.json, the tokenizer and the
/// settings for generation, such that transformers serves the model as it was trained. Throws InputError.
checkpoint::Attachments companion_files(const Workload& workload, const Notify& notify);

}  // namespace shardrun::worker
