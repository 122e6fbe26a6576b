#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "runtime/checkpoint/saver.h"

namespace shardrun::comm {
class Collectives;
}
namespace shardrun::zero {
class Engine;
}

namespace shardrun::worker {

class Control;

/// Arrays that a checkpoint holds besides the engine's, such as a model's buffers, by tensor and slot.
using ExtraArrays = std::map<std::pair<std::string, std::string>, std::vector<float>>;

struct Save {
  checkpoint::Manifest manifest;
  /// Written by the rank that gives them.
  ExtraArrays arrays;
  /// The step of a checkpoint that must not be pruned.
  std::optional<std::int64_t> best;
  /// If the save fails, the user is told and training goes on.
  bool may_fail = false;
};

/// Writes a rank's part of each checkpoint in the background, one at a time, and tells the coordinator of it.
/// Until the engine next changes its state, the writer reads that in place; the engine then has it copy
/// what is left. Every rank makes the same calls, from the training thread.
class CheckpointWriter {
 public:
  /// Blocks for the other ranks.
  CheckpointWriter(Control& control, comm::Collectives& collectives);
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;
  ~CheckpointWriter();

  checkpoint::Group& group() { return group_; }

  /// Waits for the save under way. Later saves are of `engine`, and go to `folder`. This fills in the options
  /// about memory and messages. The coordinator hears of the checkpoints if `reports`.
  void open(zero::Engine& engine, const checkpoint::OutputFolder& folder, checkpoint::SaverOptions options,
            bool reports = true);
  /// Waits for the save before, and then returns at once.
  void save(Save save);
  /// Lets the latest save prune older checkpoints, under SaverOptions::needs_confirmation.
  void confirm() { saver_->confirm(); }
  /// Blocks until the save under way, if any, is published. Throws its Error on the ranks where it failed,
  /// and PeerError on the others.
  void wait();

 private:
  void release_state();
  void attempt(const std::function<void()>& work);

  Control& control_;
  checkpoint::Group group_;
  zero::Engine* engine_ = nullptr;
  std::int64_t step_ = 0;
  bool may_fail_ = false;
  /// The time that the latest save has cost, until its state is released.
  std::optional<std::chrono::steady_clock::duration> stall_;
  std::optional<checkpoint::Saver> saver_;
};

}  // namespace shardrun::worker
