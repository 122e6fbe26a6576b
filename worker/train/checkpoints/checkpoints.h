#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "runtime/config/job.h"
#include "worker/train/checkpoints/run_description.h"

namespace shardrun::zero {
class Engine;
}

namespace shardrun::worker {

class BestCheckpoint;
struct Rank;

/// Figures that the loop wants back when it continues, such as its running loss sum. Rank 0's are kept.
using LoopValues = std::map<std::string, double>;

struct ResumePoint {
  std::int64_t step = 0;
  std::int64_t global_batch = 0;
  LoopValues values;
  /// As in RunDescription.
  std::map<std::string, std::string> commits;
};

/// A job's checkpoints and its exported model. Every rank makes the same calls in the same order, from
/// the training thread. The rank's CheckpointWriter does the writing.
class Checkpoints {
 public:
  /// Finds and verifies the checkpoint to continue from, and changes nothing on disk. Blocks for the
  /// other ranks. Throws InputError.
  Checkpoints(const config::Job& job, Rank& rank);
  ~Checkpoints();

  /// Unset when the job starts afresh.
  const std::optional<ResumePoint>& resume_point() const;

  /// Says what the job trains. Returns true if the resume point has changed in the light of that; the job
  /// must then be resolved for the new one, and described again.
  [[nodiscard]] bool describe(RunDescription run);

  /// Call it once, after the job's last check of its input: this is where overwrite_output_dir clears
  /// old checkpoints. Fills the engine, says so and returns true, or returns false when the job starts
  /// afresh and the caller must load the initial weights. Another run's work in the way is an InputError.
  [[nodiscard]] bool load(zero::Engine& engine);

  /// Starts to save the engine as it is after `step`, and returns at once, unless the save before is
  /// still under way. Does nothing if that step is already saved. Rank 0 reports the step's metrics first.
  /// A `temporary` checkpoint goes once a later one is whole, and does not count towards save_total_limit.
  void save(std::int64_t step, const LoopValues& values, bool temporary = false);

  /// Renames the checkpoints that hold the engine's present weights, so that a rerun continues from before
  /// them. Returns the step that it would continue from, or 0.
  std::int64_t set_aside_diverged();

  /// After load(). Null if the job ranks no evaluations. Saves record it, and do not prune its holder.
  BestCheckpoint* best();
  /// Gives the engine the best checkpoint's weights, once no save is under way. Nothing may be saved from
  /// then on.
  void load_best();

  /// Writes config.json, model.safetensors or model.onnx, and the tokenizer's files into output_dir, after
  /// load(). Blocks for the other ranks.
  void export_model(std::int64_t step);
  /// The export replaces the initial weights, so a restart after it needs a checkpoint.
  bool exports_in_place() const;

  /// The run has finished. With `discard_last`, a temporary checkpoint of its last step goes.
  void conclude(bool discard_last);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace shardrun::worker
