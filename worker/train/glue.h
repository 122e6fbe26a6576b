#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "worker/train/dataset_files.h"
#include "worker/train/workload.h"

/// What GLUE's tasks have beyond classification and regression, under the names of run_glue.py. `task` is
/// empty for any other job.
namespace shardrun::worker {

/// The results that add_glue_scores() adds.
std::vector<std::string_view> glue_score_names(const std::string& task);

/// Whether add_glue_scores() needs every row's answer and target.
inline bool has_correlations(const std::string& task) { return task == "stsb"; }

/// `results` are those of the evaluation. A correlation is NaN where either side is constant.
void add_glue_scores(const std::string& task, std::span<const double> answers,
                     std::span<const double> targets, protocol::Results& results);

/// MNLI's mismatched rows, with the classes of `workload.data`. Null if the job has none. Throws InputError.
std::unique_ptr<data::Data> load_mismatched(const Workload& workload, const DatasetFiles& files,
                                            data::ModelFacts model, const Progress& progress);

}  // namespace shardrun::worker
