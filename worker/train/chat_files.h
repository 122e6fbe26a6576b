#pragma once

#include "runtime/base/progress.h"
#include "runtime/config/job.h"
#include "worker/train/model_files.h"

namespace shardrun::worker {

/// The name under which a run pins, among its commits, the date that its chat template printed.
inline constexpr const char* kTemplateDate = "the chat template's date";

/// The job's data settings, with what a chat template needs and every rank must agree on: the date of the
/// run's start, and a folder in place of a hub id, whose commit is added to `commits`. Throws InputError.
config::DataConfig with_chat_files(const config::Job& job, const Progress& progress, const Notify& notify,
                                   const Team& team, Commits& commits);

}  // namespace shardrun::worker
