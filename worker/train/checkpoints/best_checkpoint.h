#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "runtime/base/progress.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/group.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/config/job.h"

namespace shardrun::worker {

/// Which of a run's checkpoints had the best evaluation. Every rank makes the same calls, and they agree.
class BestCheckpoint {
 public:
  struct Holder {
    std::int64_t step = 0;
    double value = 0;
    /// Empty if it is in the job's own output folder, which may be moved.
    std::filesystem::path elsewhere;
  };

  /// `validation_fingerprint` is that of the rows that are evaluated.
  BestCheckpoint(config::BestConfig config, std::uint64_t validation_fingerprint,
                 const checkpoint::OutputFolder& folder, checkpoint::Group& group);

  /// Takes over what the checkpoint at `path` knew, unless that was measured otherwise or is gone.
  void inherit(const std::filesystem::path& path, const checkpoint::Manifest& manifest, const Notify& notify);
  void record(checkpoint::Manifest& manifest) const;

  /// Returns whether this evaluation is the best so far. A tie goes to the earlier one, and NaN never wins.
  bool judge(std::int64_t step, const std::map<std::string, double>& results);
  bool has_judged(std::int64_t step) const { return judged_step_ == step; }

  const std::optional<Holder>& holder() const { return holder_; }
  /// Unset if there is no holder in the job's own output folder.
  std::optional<std::int64_t> step_in_folder() const;
  /// The holder's.
  std::filesystem::path path() const;
  /// Such as "lowest eval_loss".
  std::string criterion() const;

 private:
  bool holds_on_rank_zero(bool condition) { return group_.any(group_.rank() == 0 && condition); }

  config::BestConfig config_;
  std::string validation_data_;
  const checkpoint::OutputFolder& folder_;
  checkpoint::Group& group_;
  std::optional<Holder> holder_;
  /// A stop can interrupt an evaluation, so a checkpoint may be saved before its own step is judged.
  std::int64_t judged_step_ = 0;
};

}  // namespace shardrun::worker
