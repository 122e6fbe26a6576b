#pragma once

#include <string>
#include <vector>

#include "runtime/base/progress.h"
#include "runtime/checkpoint/reader.h"
#include "worker/train/checkpoints/training_settings.h"
#include "worker/train/workload.h"

namespace shardrun::worker {

/// Names the run that a checkpoint or an export with these facts belongs to. Commands that would train the
/// same model from the start get the same name, and a run keeps its name as it is continued.
std::string run_id(const RunFacts& facts);

/// The Workload's `commits`, from a checkpoint's facts.
Commits commits_in(const RunFacts& facts);

/// Whether the job's export takes the place of the weights that it starts from.
bool trains_in_place(const Workload& run);

/// What makes a job the same run as the one that wrote a checkpoint or a model.
class RunIdentity {
 public:
  /// Samples the pretrained weights. `exported_config` is the config.json that the job would export. With
  /// an adapter, `base_checksum` is that of the FrozenBase. The first two arguments must outlive it.
  RunIdentity(const Workload& run, const TrainingSettings& settings, std::string exported_config,
              const std::string& base_checksum);

  /// For the manifest's `run`.
  const RunFacts& facts() const { return facts_; }

  /// Why this job cannot continue the checkpoint, as the rest of a sentence about it; empty if it can.
  std::string obstacle(const checkpoint::Reader& checkpoint) const;
  /// The settings in which this job differs from the one that saved the checkpoint.
  std::vector<std::string> changes(const checkpoint::Reader& checkpoint,
                                   TrainingSettings::Length length = TrainingSettings::Length::kCounts) const;
  bool has_steps_after(const checkpoint::Reader& checkpoint) const;

  /// Throws an InputError that names the obstacle and the way out.
  void check_same_run(const checkpoint::Reader& checkpoint) const;
  /// The same, and refuses settings that would have no step to act on. Notes the other changes.
  void check_start(const checkpoint::Reader& checkpoint, const Notify& notify) const;

  /// How an exported model, with these facts and this config.json, was trained otherwise; empty if it was
  /// not.
  std::string difference_from_export(const RunFacts& facts, const std::string& config_json) const;
  bool was_trained_in_place_on_these_rows(const RunFacts& facts) const;

  /// Keeps the checkpoint's name for the run, and its record of the weights that the run began from.
  void inherit(const checkpoint::Manifest& manifest);

 private:
  std::string config_difference(const std::string& saved_json) const;
  std::string model_difference(const checkpoint::Reader& checkpoint) const;
  std::string training_difference(const checkpoint::Manifest& manifest) const;

  const Workload& run_;
  const TrainingSettings& settings_;
  const std::string exported_config_;
  RunFacts facts_;
};

}  // namespace shardrun::worker
