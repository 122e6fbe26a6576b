#include "launcher/commands/output_check.h"

#include <algorithm>
#include <string>

#include <fmt/ranges.h>

#include "launcher/output/own_files.h"
#include "runtime/base/checkpoint_folders.h"
#include "runtime/base/error.h"
#include "runtime/base/model_folder.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> results_in(const fs::path& folder) {
  std::vector<fs::path> paths = worker_results(folder);
  std::error_code ignored;
  for (const char* name : {kMetricsFile, kEvaluationsFile, kResultsFile}) {
    if (fs::exists(folder / name, ignored)) paths.push_back(folder / name);
  }
  return paths;
}

bool is_or_lies_in(const fs::path& input, const fs::path& place) {
  std::error_code ignored;
  for (fs::path path = fs::canonical(input, ignored); path.has_relative_path(); path = path.parent_path()) {
    if (fs::equivalent(path, place, ignored)) return true;
  }
  return false;
}

void check_inputs(const config::Job& job, std::vector<fs::path> inputs) {
  for (const config::DataFiles* files :
       {&job.data.train_file, &job.data.validation_file, &job.data.test_file}) {
    inputs.insert(inputs.end(), files->paths.begin(), files->paths.end());
  }
  std::vector<fs::path> places = results_in(job.output_dir);
  if (!job.data.train_file.empty()) {
    for (const std::string& name : model_files_in(job.output_dir)) places.push_back(job.output_dir / name);
    for (const auto& [step, checkpoint] : checkpoints_in(job.output_dir)) places.push_back(checkpoint);
  }
  std::error_code ignored;
  for (const fs::path& input : inputs) {
    const bool inside = is_or_lies_in(input, job.output_dir);
    for (const fs::path& place : places) {
      if (!(inside ? is_or_lies_in(input, place) : fs::equivalent(input, place, ignored))) continue;
      throw InputError("the job reads {}, and its output would replace or remove {}; use another output_dir",
                       input.string(), place == input ? "that" : place.string());
    }
  }
}

bool has_been_trained_in(const fs::path& folder) {
  std::error_code ignored;
  // A run may have been copied without its hidden files.
  return fs::exists(ControlFiles(folder).timeline, ignored) ||
         std::ranges::any_of(checkpoints_in(folder), [&](const auto& checkpoint) {
           return fs::exists(checkpoint.second / "manifest.json", ignored);
         });
}

void check_results(const config::Job& job) {
  if (job.overwrite_output_dir || has_been_trained_in(job.output_dir)) return;
  std::error_code ignored;
  const bool evaluated_here = fs::exists(ControlFiles(job.output_dir).status, ignored);
  std::vector<std::string> names;
  for (const fs::path& path : results_in(job.output_dir)) {
    const bool of_training = path.filename() == kMetricsFile || path.filename() == kEvaluationsFile;
    if (of_training || !evaluated_here) names.push_back(path.lexically_relative(job.output_dir));
  }
  if (names.empty()) return;
  throw InputError(
      "{} holds {}, which no job there has written and this one would replace. Use another output_dir, or "
      "set overwrite_output_dir",
      job.output_dir.string(), fmt::join(names, ", "));
}

/// A job that only evaluates reads no checkpoint, so its figures would pass for those of the folder's run.
void check_evaluation_folder(const config::Job& job) {
  std::error_code ignored;
  if (!job.data.train_file.empty() || !fs::exists(job.output_dir / kMetricsFile, ignored) ||
      fs::equivalent(job.model.name_or_path, job.output_dir, ignored))
    return;
  throw InputError(
      "{0} holds a training run, and this job only evaluates {1}. To evaluate that run's model, give {0} as "
      "model_name_or_path; otherwise use another output_dir",
      job.output_dir.string(), job.model.name_or_path);
}

}  // namespace

void check_output_dir(const config::Job& job, const std::vector<fs::path>& settings_files) {
  check_inputs(job, settings_files);
  check_results(job);
  check_evaluation_folder(job);
}

}  // namespace shardrun::launcher
