#pragma once

#include <cstdint>

#include "runtime/checkpoint/start.h"
#include "worker/rank/rank.h"
#include "worker/train/checkpoints/run_identity.h"
#include "worker/train/checkpoints/run_record.h"

namespace shardrun::worker {

/// Chooses where a job begins. The rule: overwrite_output_dir and resume_from_checkpoint act when a run is
/// started, and the same command continues that run until it has finished. Every rank makes the same calls.
class RunStart {
 public:
  /// Finds and verifies a checkpoint, and changes nothing on disk. `record` is null on all ranks but 0.
  /// Throws InputError.
  RunStart(const config::Job& job, const RunRecord* record, Rank& rank);

  /// Null when the job starts afresh.
  const checkpoint::Reader* checkpoint() const { return start_.checkpoint.get(); }
  /// Whether the checkpoint is in the job's own output folder. Known on rank 0.
  bool continues_here() const;
  /// The job has trained here in an earlier generation, and has been checked then.
  bool restarted() const { return rank_.control.assignment().training_began; }
  /// On rank 0.
  bool requeued() const { return record_->requeued(); }
  /// Whether the job goes on where to refuse somebody else's model files would be wrong: after a requeue,
  /// under an overwrite_output_dir that has done its work, or without the records that would show the
  /// folder's model to be the run's own. Known on rank 0.
  bool sets_others_aside() const {
    return repeats_command_ || (continues_here() && (requeued() || !record_->exists()));
  }
  /// The latest step that the folder holds in a checkpoint that is not about to be deleted. Known on rank 0.
  std::int64_t saved_step() const;

  /// Whether this is the same command is known only once the model and the data are. Returns true if it is
  /// not, and the start has changed. `identity` is null on all ranks but 0.
  bool reconsider(const RunIdentity* identity);

  /// On rank 0. The first throws InputError, and the second makes the start the folder's newest checkpoint.
  void check(const Workload& run, const RunIdentity& identity) const;
  void prepare_folder() const;

 private:
  void find();
  void check_resume_switch() const;
  void check_requeued_settings(const RunIdentity& identity) const;

  const config::Job& job_;
  const RunRecord* record_;
  const Rank& rank_;
  checkpoint::Group& group_;
  const checkpoint::OutputFolder folder_;
  /// The job's keys ask for another start, but it seems to be the command that began the folder's run.
  bool repeats_command_ = false;
  checkpoint::Start start_;
};

}  // namespace shardrun::worker
