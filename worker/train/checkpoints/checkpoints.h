#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "worker/train/checkpoints/best_checkpoint.h"
#include "worker/train/checkpoints/folder_model.h"
#include "worker/train/checkpoints/frozen_base.h"
#include "worker/train/checkpoints/run_start.h"

namespace shardrun::worker {

/// Figures that the loop wants back when it continues, such as its running loss sum. Rank 0's are kept.
using LoopValues = std::map<std::string, double>;

/// A job's checkpoints and its exported model. Every rank makes the same calls in the same order, from
/// the training thread. The rank's CheckpointWriter does the writing.
class Checkpoints {
 public:
  /// Finds and verifies the checkpoint to continue from, and changes nothing on disk. Blocks for the
  /// other ranks. Throws InputError.
  Checkpoints(config::Job job, Rank& rank);

  /// Until load(): the manifest of the checkpoint to continue from, or null when the job starts afresh.
  const checkpoint::Manifest* resume_point() const {
    return start_->checkpoint() ? &start_->checkpoint()->manifest() : nullptr;
  }

  /// Says what the job trains. Returns true if the resume point has changed in the light of that; the job
  /// must then be resolved for the new one, and described again. `run` must outlive this object.
  [[nodiscard]] bool describe(const Workload& run);

  /// Call it once, after the job's last check of its input: this is where overwrite_output_dir clears
  /// old checkpoints. If there is a resume point, it fills the engine from that and says so. Another run's
  /// work in the way is an InputError.
  void load(zero::Engine& engine);

  /// On rank 0, after load(): what the run's checkpoints say about it.
  const RunFacts& facts() const { return identity_->facts(); }

  /// Starts to save the engine as it is after `step`, and returns at once, unless the save before is
  /// still under way. Does nothing if that step is already saved. Rank 0 reports the step's metrics first.
  /// A `temporary` checkpoint goes once a later one is whole, and does not count towards save_total_limit.
  void save(std::int64_t step, const LoopValues& values, bool temporary = false);

  /// Renames the checkpoints that hold the engine's present weights, so that a rerun continues from before
  /// them. Returns the step that it would continue from, or 0.
  std::int64_t set_aside_diverged();

  /// After load(). Null if the job ranks no evaluations. Saves record it, and do not prune its holder.
  BestCheckpoint* best() { return best_ ? &*best_ : nullptr; }
  /// Gives the engine the best checkpoint's weights, once no save is under way. Nothing may be saved from
  /// then on.
  void load_best();

  /// Writes the model or its adapter, with the configuration and the tokenizer, into output_dir, after
  /// load(). Blocks for the other ranks.
  void export_model(std::int64_t step);
  /// The export replaces the initial weights, so a restart after it needs a checkpoint.
  bool exports_in_place() const { return in_place_; }

  /// The run has finished. With `discard_last`, a temporary checkpoint of its last step goes.
  void conclude(bool discard_last);

 private:
  /// On rank 0. Throws InputError if the job may not have the folder.
  void claim_folder();
  /// On rank 0, before it changes the folder. A coordinator that has lost its lock does not answer.
  void confirm_folder() const;
  checkpoint::ModelExport model_export() const;

  const config::Job job_;
  Rank& rank_;
  checkpoint::Group& group_;
  const checkpoint::OutputFolder folder_;
  const TrainingSettings settings_;
  const Workload* run_ = nullptr;
  /// Of an ONNX graph: what to export, without its weights' values.
  std::string skeleton_;
  /// Only with an adapter.
  std::optional<FrozenBase> base_;
  bool in_place_ = false;
  zero::Engine* engine_ = nullptr;

  // These four are on rank 0 alone.
  checkpoint::Attachments attachments_;
  std::optional<RunRecord> record_;
  std::optional<RunIdentity> identity_;
  std::optional<FolderModel> model_;

  /// Until load().
  std::optional<RunStart> start_;
  std::optional<BestCheckpoint> best_;
  std::optional<std::int64_t> saved_step_;
};

}  // namespace shardrun::worker
