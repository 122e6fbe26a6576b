#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/base/progress.h"
#include "runtime/checkpoint/reader.h"
#include "runtime/config/job.h"
#include "worker/checkpoints/checkpoints.h"

namespace shardrun::worker {

/// What makes a job the same run as the one that wrote a checkpoint.
class RunIdentity {
 public:
  /// `slots` are the master and the optimizer's moments. Samples the pretrained weights.
  RunIdentity(const config::Job& job, RunDescription run, std::vector<std::string> slots);

  /// For the manifest's `run`.
  const std::map<std::string, std::string>& facts() const { return facts_; }

  /// Throws an InputError that names the first difference and the way out. Notes those that are
  /// allowed but change the numbers.
  void check(const checkpoint::Reader& checkpoint, const Notify& notify) const;

  /// A finished run may leave a model and no checkpoint. These remember what it was trained from, and
  /// throw an InputError if this job would replace it with another model, or one of other data.
  void record_export(const std::filesystem::path& output_dir) const;
  void check_export(const std::filesystem::path& output_dir) const;

  /// Keeps the checkpoint's record of the weights that the run began from.
  void inherit(const checkpoint::Manifest& manifest);

 private:
  std::string model_difference(const checkpoint::Reader& checkpoint) const;
  std::string training_difference(const checkpoint::Manifest& manifest) const;

  RunDescription run_;
  std::vector<std::string> slots_;
  std::map<std::string, std::string> facts_;
};

}  // namespace shardrun::worker
