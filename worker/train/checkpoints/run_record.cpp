#include "worker/train/checkpoints/run_record.h"

#include <cstdlib>
#include <fstream>

#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/base/files.h"

namespace shardrun::worker {
namespace {

// These names are in users' folders, so they must not change.
constexpr const char* kStartKeys = "start";
constexpr const char* kState = "state";
constexpr const char* kSucceeded = "succeeded";
constexpr const char* kGeneration = "generation";
constexpr const char* kSlurmJob = "SLURM_JOB_ID";
constexpr const char* kSlurmRestarts = "SLURM_RESTART_COUNT";

std::string field(const RunFacts& fields, const char* name) { return fact(fields, name, ""); }

/// Empty if the job leaves it to the folder where it starts. A checkpoint in the folder moves with it.
std::string start_keys(const config::Job& job) {
  std::string keys = job.overwrite_output_dir ? "overwrite;" : "";
  if (job.save.resume == false) keys += "afresh;";
  if (job.save.resume_from.empty()) return keys;
  const std::filesystem::path below = job.save.resume_from.lexically_relative(job.output_dir);
  return keys + (below.string().starts_with("..") ? job.save.resume_from : below).string();
}

}  // namespace

const char* start_key(const config::Job& job) {
  if (start_keys(job).empty()) return nullptr;
  return job.overwrite_output_dir ? "overwrite_output_dir" : "resume_from_checkpoint";
}

RunFacts read_strings(const std::filesystem::path& file) {
  const auto object = nlohmann::json::parse(std::ifstream(file), nullptr, /*allow_exceptions=*/false);
  RunFacts strings;
  if (!object.is_object()) return strings;
  for (const auto& [name, value] : object.items()) {
    if (value.is_string()) strings[name] = value.get<std::string>();
  }
  return strings;
}

void write_strings(const std::filesystem::path& file, const RunFacts& strings) {
  write_file_atomically(
      file, nlohmann::json(strings).dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
}

RunRecord::RunRecord(const config::Job& job)
    : job_(job),
      file_(job.output_dir / ".shardrun/run.json"),
      earlier_(read_strings(file_)),
      own_{{kStartKeys, start_keys(job)}, {kState, "unfinished"}} {
  for (const char* variable : {kSlurmJob, kSlurmRestarts}) {
    if (const char* value = std::getenv(variable)) own_[variable] = value;
  }
}

bool RunRecord::requeued() const {
  return own_.contains(kSlurmJob) && field(earlier_, kSlurmJob) == own_.at(kSlurmJob) &&
         field(earlier_, kSlurmRestarts) != field(own_, kSlurmRestarts);
}

bool RunRecord::left_unfinished() const {
  return field(exists() ? earlier_ : read_strings(file_.parent_path() / "status.json"), kState) != kSucceeded;
}

bool RunRecord::awaits_this_command() const {
  // Without a record nobody knows how the run began. Going back to a checkpoint deletes nothing.
  if (!exists()) return job_.save.resume_from.empty() && left_unfinished();
  return field(earlier_, kStartKeys) == start_keys(job_) && (left_unfinished() || requeued());
}

void RunRecord::begin(const std::string& token, bool continues_here) {
  if (continues_here && start_keys(job_).empty() && left_unfinished()) {
    own_[kStartKeys] = field(earlier_, kStartKeys);
  }
  own_[kGeneration] = token;
  write_strings(file_, own_);
}

void RunRecord::finish() {
  own_[kState] = kSucceeded;
  write_strings(file_, own_);
}

void RunRecord::check_folder() const {
  if (field(read_strings(file_), kGeneration) == own_.at(kGeneration)) return;
  throw Error("output_dir {} was deleted or replaced while the job ran", job_.output_dir.string());
}

}  // namespace shardrun::worker
