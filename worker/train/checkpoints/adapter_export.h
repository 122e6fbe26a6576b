#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "runtime/checkpoint/model_export.h"
#include "worker/train/workload.h"

/// What a job with an adapter exports, in PEFT's format; see Note [Adapters].
namespace shardrun::worker {

/// Adds adapter_config.json to a whole model's attachments, and names the tokenizer's class, which loaders
/// would otherwise take from config.json.
void add_adapter_attachments(const Workload& run, checkpoint::Attachments& attachments);

/// The export_plan.json from which `shardrun export` makes the adapter or the merged model.
std::string adapter_export_plan(const Workload& run, const std::map<std::string, std::int64_t>& checksums);

/// Those of a checkpoint's tensors that the adapter's file lacks.
std::vector<ParameterShape> tensors_outside_adapter(const Workload& run);

/// Turns the export of the whole model into that of the adapter. Only rank 0 has attachments.
void export_only_adapter(const Workload& run, checkpoint::ModelExport& model);
/// The same for what a rank writes of it.
void export_only_adapter(const Workload& run, std::vector<StateRange>& owned, StateReader& read);

/// The settings that a checkpoint's adapter must have to be continued, in words. Empty without an adapter.
std::string describe_adapter(const Workload& run);

}  // namespace shardrun::worker
