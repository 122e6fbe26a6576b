#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "runtime/checkpoint/file_claims.h"
#include "runtime/checkpoint/model_export.h"
#include "worker/train/checkpoints/run_start.h"

namespace shardrun::worker {

/// Decides what a job's export may do to the model's files that are in its output folder. The export replaces
/// what the run wrote, and what overwrite_output_dir gives up. It sets the job's own inputs aside. Anything
/// else refuses the job before it trains.
class FolderModel {
 public:
  /// Both must outlive it.
  FolderModel(const Workload& run, const RunIdentity& identity);

  /// Throws InputError, and then has changed nothing.
  void claim(const checkpoint::ModelExport& model, const RunStart& start);

  checkpoint::FileClaims& claims() { return claims_; }
  /// After an export.
  void record(std::int64_t step) const;

 private:
  bool is_input(const std::string& name) const;
  void check_finished_model(const std::string& difference, const RunStart& start) const;

  const Workload& run_;
  const RunIdentity& identity_;
  const std::filesystem::path& folder_;
  checkpoint::FileClaims claims_;
  /// Of the model that a job finished here; empty if its weights are no longer in the folder.
  RunFacts finished_;
};

/// The step of the model that a job has finished in the folder; 0 if there is none.
std::int64_t finished_step(const std::filesystem::path& folder);

/// What overwrite_output_dir means for these files. One that belongs to no model, and has none of the
/// export's names, is only set aside.
void give_up_files(const std::filesystem::path& folder, const checkpoint::ModelExport& model,
                   const std::vector<std::string>& names, checkpoint::FileClaims& claims);

}  // namespace shardrun::worker
