#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "runtime/base/state.h"
#include "runtime/config/job.h"
#include "runtime/models/pretrained.h"
#include "worker/train/model_files.h"

// Note [Adapters]
// With use_peft, each parameter is either the adapter's or the base's. The adapter has the LoRA factors and
// the modules that train whole, and it is what the job exports. The base is frozen. The engine keeps it in
// the compute type alone, and checkpoints leave it out: a start, a resume and a merge all read it from its
// own files, which the checkpoint knows by their checksums.

namespace shardrun::worker {

class StoredAdapter;
struct Workload;

struct Adapter {
  /// The adapter that model_name_or_path names; null for a new one.
  std::shared_ptr<const StoredAdapter> start;
  /// The parameters that `start` supplies, with their names in its file.
  std::map<std::string, std::string> given;
  /// The parameters that checkpoints leave out, with their tensors in the base's files.
  models::StoredNames in_base;
};

/// Unset if the job has no adapter. If it names a stored one, this puts that one's base and settings in
/// `job.model`. Throws InputError.
std::optional<Adapter> open_adapter(config::Job& job, const ModelFiles& files);

/// Fills in the workload's adapter, once its model is built and its weights are located. A module that the
/// base's files lack must train, so this may build the model again. Unless they are `downloaded`, the weights
/// of a model on the hub are not opened. Throws InputError.
void settle_adapter(Workload& run, c10::Device device, bool downloaded);

/// The modules that train whole: those of lora_modules_to_save, the head, and new ones.
std::vector<std::string> saved_modules(const Workload& run);
/// The modules that have factors, in the model's order.
std::vector<std::string> adapted_modules(const Workload& run);

/// The parameters that a stored adapter supplies, and a reader that takes those from there.
std::set<std::string> given_by_adapter(const Workload& run);
StateReader with_stored_adapter(const Workload& run, StateReader base);

/// Rounds the base to the compute type, or the engine would keep an exact copy beside it. It changes nothing
/// in a job without an adapter.
StateReader with_rounded_base(const Workload& run, StateReader read);

/// Whether checkpoints leave this parameter out.
bool stays_in_base(const Workload& run, const std::string& parameter);
/// What checkpoints hold.
std::vector<ParameterShape> saved_shapes(const Workload& run);

}  // namespace shardrun::worker
