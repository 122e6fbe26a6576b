#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "runtime/checkpoint/export_plan.h"

/// The adapter in a job's output folder may be in no checkpoint, or in another than the newest. So the job
/// leaves in .shardrun what else a merge needs: the export's plan, and the tensors that neither the adapter
/// nor the base's files have, such as buffers.
namespace shardrun::worker {

struct MergeInputs {
  std::string run_id;
  /// Those of a checkpoint, with its plan. Like `run_id`, they are needed on rank 0 alone.
  checkpoint::Attachments attachments;
  std::vector<ParameterShape> other_tensors;
};

/// Every rank calls it, with all the state that it owns.
void save_merge_inputs(const std::filesystem::path& output_dir, const MergeInputs& inputs,
                       std::vector<StateRange> owned, const StateReader& read, checkpoint::Group& group,
                       const Progress& progress);

/// The folder's adapter, as if it were a checkpoint. Unset if no job has left its merge's inputs there.
std::optional<checkpoint::SavedState> open_finished_adapter(const std::filesystem::path& output_dir);

}  // namespace shardrun::worker
