#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "runtime/base/progress.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/group.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/snapshot.h"

namespace shardrun::checkpoint {

/// The callbacks run on the writer's thread, except `spare_bytes`.
struct SaverOptions {
  /// Needed on rank 0 alone.
  Attachments attachments;
  /// How many checkpoints to keep; 0 keeps all.
  std::int64_t keep = 0;
  /// A checkpoint displaces older ones only if confirm() is called for it.
  bool needs_confirmation = false;
  /// Older checkpoints lose the optimizer's state.
  bool drops_old_moments = false;
  std::int64_t block_numel = 1 << 21;
  /// How much a copy of unwritten state may take.
  std::function<std::int64_t()> spare_bytes = [] { return std::int64_t{0}; };
  /// Called only while training waits for the save, so that it cannot hide a hung step.
  Progress progress = ignore_progress;
  Notify notify = [](const std::string& /*line*/) {};
  /// On rank 0, around the rename that gives a checkpoint its name.
  std::function<void()> before_publish = [] {};
  std::function<void(std::int64_t step)> published = [](std::int64_t /*step*/) {};
};

/// Saves checkpoints in the background, one at a time. Each rank's thread writes a shard and reports it
/// through the store; rank 0's then adds the manifest, publishes and prunes. Every rank makes the same
/// calls, from one thread. The destructor abandons a save under way, and waits for no other rank.
class Saver {
 public:
  Saver(OutputFolder folder, const Group& group, SaverOptions options);

  /// Waits for the save before, then returns at once. `manifest` lacks only its files. Until release()
  /// or wait(), the state behind `live` must not change. The checkpoint of step `best` is not pruned.
  void save(Manifest manifest, std::vector<StateRange> owned, StateReader live,
            std::optional<std::int64_t> best = std::nullopt);

  /// Lets the live state change, and returns the bytes copied for that. Never waits for another rank.
  /// Throws if the save has failed on this one.
  std::int64_t release();

  /// Says that the latest save holds a state worth continuing. It has no effect after wait().
  void confirm();

  /// Blocks until the save is published. Throws its Error where it failed, and PeerError elsewhere.
  void wait();

 private:
  void run(const std::stop_token& stop);
  std::vector<FileRecord> write_shards(const std::stop_token& stop);
  /// Returns the failure of another rank, if there was one.
  std::optional<std::string> collect_shards(const std::stop_token& stop);
  void complete_and_publish();
  /// Blocks until confirm() or wait() is called.
  bool await_confirmation(const std::stop_token& stop);
  void decide(bool confirmed);
  void prune();
  /// Returns the message for the other ranks.
  std::string record_failure(const std::exception& error);
  void throw_own_failure();
  std::string key(std::int64_t save, const std::string& what) const;

  const OutputFolder folder_;
  const Group& group_;
  const SaverOptions options_;
  std::int64_t pruned_step_ = 0;

  /// Of the latest save.
  std::int64_t number_ = 0;
  Manifest manifest_;
  std::optional<std::int64_t> best_;
  std::filesystem::path partial_;
  std::unique_ptr<Snapshot> snapshot_;
  std::atomic<bool> training_waits_ = false;
  std::mutex mutex_;
  std::exception_ptr failure_;
  std::optional<bool> confirmed_;
  std::condition_variable_any decided_;
  /// Last, so that it is joined before the rest is destroyed.
  std::jthread writer_;
};

}  // namespace shardrun::checkpoint
