#include "worker/train/checkpoints/run_start.h"

#include <algorithm>
#include <optional>

#include <fmt/ranges.h>

namespace shardrun::worker {

RunStart::RunStart(const config::Job& job, const RunRecord* record, Rank& rank)
    : job_(job), record_(record), rank_(rank), group_(rank.writer->group()), folder_(job.output_dir) {
  group_.on_rank_zero([&] {
    const std::vector<checkpoint::Entry> entries = folder_.entries();
    repeats_command_ =
        start_key(job) != nullptr && !restarted() && job.save.resume != true &&
        record->awaits_this_command() &&
        std::ranges::count(entries, checkpoint::Owner::kShardrun, &checkpoint::Entry::owner) > 0;
  });
  repeats_command_ = group_.any(repeats_command_);
  find();
}

void RunStart::check_resume_switch() const {
  if (!job_.save.resume) return;
  const std::vector<checkpoint::Entry> entries = folder_.entries();
  if (*job_.save.resume && entries.empty()) {
    throw InputError(
        "resume_from_checkpoint is true, but {} has no checkpoint. Without that key, a job continues if it "
        "can and otherwise starts afresh",
        job_.output_dir.string());
  }
  if (!*job_.save.resume && !entries.empty() && !job_.overwrite_output_dir) {
    throw InputError(
        "resume_from_checkpoint is false, but {} has the checkpoints of an earlier run. To start afresh, use "
        "another output_dir or set overwrite_output_dir; to continue, remove resume_from_checkpoint",
        job_.output_dir.string());
  }
}

void RunStart::find() {
  const bool goes_on = restarted() || repeats_command_;
  if (!goes_on) group_.on_rank_zero([&] { check_resume_switch(); });
  start_ = checkpoint::find_start(folder_,
                                  {.resume_from = job_.save.resume_from,
                                   .overwrite = job_.overwrite_output_dir && job_.save.resume != true,
                                   .restarted = goes_on},
                                  group_, rank_.progress, rank_.notify);
}

bool RunStart::continues_here() const {
  return checkpoint() != nullptr &&
         checkpoint::same_folder(checkpoint()->folder(), folder_.checkpoint(checkpoint()->manifest().step));
}

std::int64_t RunStart::saved_step() const {
  std::int64_t step = continues_here() ? checkpoint()->manifest().step : 0;
  for (const checkpoint::Entry& entry : start_.superseded) step = std::max(step, entry.step);
  return step;
}

/// Nobody watches a requeue, so it deletes nothing, whatever has changed meanwhile.
void RunStart::check_requeued_settings(const RunIdentity& identity) const {
  const std::vector<std::string> changes =
      identity.changes(*checkpoint(), TrainingSettings::Length::kIgnored);
  if (changes.empty()) return;
  throw InputError(
      "Slurm has requeued this job, but since {} was saved {}. To continue, undo the change; to start again, "
      "submit a new job",
      checkpoint()->folder().string(), fmt::join(changes, "; "));
}

bool RunStart::reconsider(const RunIdentity* identity) {
  if (!repeats_command_) return false;
  bool differs = false;
  group_.on_rank_zero([&] {
    const checkpoint::Reader& newest = *checkpoint();
    if (record_->requeued()) return check_requeued_settings(*identity);
    // Without a record, only the step shows that the run has finished.
    differs = !identity->changes(newest).empty() || !identity->obstacle(newest).empty() ||
              (!record_->exists() && !identity->has_steps_after(newest));
  });
  if (!group_.any(differs)) return false;
  repeats_command_ = false;
  find();
  return true;
}

void RunStart::check(const Workload& run, const RunIdentity& identity) const {
  for (const checkpoint::Entry& entry : start_.overwritten) {
    if (checkpoint::same_folder(entry.path, run.weights_folder) ||
        checkpoint::same_folder(entry.path, run.tokenizer_folder)) {
      throw InputError("overwrite_output_dir would delete {}, which this job reads; use another output_dir",
                       entry.path.string());
    }
  }
  if (checkpoint() == nullptr) return;
  identity.check_start(*checkpoint(), rank_.notify);
  // resume_from_checkpoint does not make it safe to take over the folder of another run.
  for (const checkpoint::Entry& entry : start_.superseded) {
    std::optional<checkpoint::Reader> other;
    try {
      other.emplace(entry.path).check_sizes();
    } catch (const Error&) {
      continue;
    }
    return identity.check_same_run(*other);
  }
}

void RunStart::prepare_folder() const {
  if (repeats_command_) {
    rank_.notify(fmt::format(
        "this command began the run in {}, so {} does not apply again; to start over, delete its checkpoints",
        job_.output_dir.string(), start_key(job_)));
  }
  checkpoint::prepare_folder(folder_, start_, rank_.notify);
}

}  // namespace shardrun::worker
