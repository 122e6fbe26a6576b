#pragma once

#include <memory>
#include <optional>

#include "runtime/config/job.h"
#include "runtime/hosted/source.h"
#include "runtime/models/description.h"
#include "worker/train/model_files.h"

/// Chooses between a built-in model and transformers, as model_impl asks. These throw InputError, or
/// hosted::NeedsPython in a worker that cannot run their choice.
namespace shardrun::worker {

/// The model as far as it is known before any row is read. Sets `hosted` if it is not built in.
models::Description describe_model(const config::Job& job, const ModelFiles& files,
                                   std::shared_ptr<hosted::Source>& hosted);

/// For a model that has been taken to be built in, once the rows have shown the task. Null if it stays so.
std::shared_ptr<hosted::Source> host_for_task(const config::Job& job, const ModelFiles& files,
                                              config::Task task);

}  // namespace shardrun::worker
