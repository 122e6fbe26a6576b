#pragma once

#include "runtime/base/progress.h"
#include "runtime/config/job.h"
#include "worker/train/model_files.h"

namespace shardrun::worker {

/// A job's data, with the files of its data set on this host.
struct DatasetFiles {
  config::DataConfig config;
  /// MNLI's second validation and test splits, if the job takes the first.
  config::DataFiles mismatched_validation;
  config::DataFiles mismatched_test;
  Commits commits;
};

/// Downloads the splits that the job uses, and puts their files in `config`, which is the job's. With
/// `needs_classes`, a job that does not train takes its classes from the training rows unless a card names
/// them. Throws InputError.
DatasetFiles locate_dataset(config::DataConfig config, const config::Job& job, bool needs_classes,
                            const Progress& progress, const Notify& notify, const Team& team);

}  // namespace shardrun::worker
