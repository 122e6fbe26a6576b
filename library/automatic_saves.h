#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "library/checkpoints.h"

namespace shardrun::library {

// Note [Automatic saves]
// The rank's SavePolicy says when a job should save or stop, and its CheckpointWriter writes. What is left to
// decide for a user's program is where a checkpoint goes, and whether the program could continue from it:
//   - One that has state of its own, such as a count of steps, would read stale values back. Unless it
//     registers that state, its checkpoints go to a subfolder that it does not load by accident.
//   - One that asks what is wanted gets the chance to act first.
//   - One that never asks how far it has come gets no saves by the clock, as it could not use them.
//   - One that never loads is recovered only if it counts its steps by the engine. Otherwise it would run its
//     whole loop again on top of the recovered weights.
//   - A training library, such as the Trainer, has checkpoints of its own form and gets none of the engine's;
//     see DelegatedSaves in shardrun/binding.h.

/// One engine's checkpoints, whether the program asks for them or not. Calls that may save or load block
/// until every rank has made them.
class AutomaticSaves {
 public:
  explicit AutomaticSaves(const Adopted& model) : model_(model) {}

  std::filesystem::path save(const std::filesystem::path& folder, const SaveOptions& options);
  std::optional<LoadedCheckpoint> load(const std::filesystem::path& path, const LoadOptions& options);

  /// The program has state of its own, which it has `registered` or not.
  void declare_state(bool registered);

  /// The program asks for the engine's count of steps. Returns a folder to load, if this is the first time,
  /// training has not begun, and an earlier attempt at the job left a checkpoint to recover from.
  std::optional<std::filesystem::path> recovery_point(bool before_first_batch);
  /// The program has set weights by hand. If it had already asked for the count, a recovery there would be
  /// overwritten.
  void note_write() { recoverable_ = recoverable_ && started_; }
  void note_backward();

  /// Agrees on what is wanted. Call it right after the update, before the program can start a round.
  void agree(std::chrono::duration<double> step_time);
  /// Saves if that is wanted, with what `source` gives. Returns whether the process should now exit.
  bool serve(const std::function<SaveOptions()>& source);
  /// What is wanted of the program, which now has the chance to act on it.
  const worker::Wanted& tell_program() const;
  /// Tells the coordinator whether a request to save could be served, if that has changed.
  void report_obstacle() const;

  /// What a checkpoint records as the samples in a step.
  std::int64_t global_batch = 0;

 private:
  std::string obstacle() const;
  void save_unasked(const std::function<SaveOptions()>& source, bool complete);
  std::filesystem::path write(const std::filesystem::path& folder, const SaveOptions& options, SaveKind kind);
  void move_to(const std::filesystem::path& folder);

  const Adopted& model_;
  /// Tells this engine's checkpoints from those of others that the job's command makes.
  const int number_ = ++process().engines_made;
  /// Where the program last loaded or saved; empty before.
  std::filesystem::path folder_;
  std::filesystem::path loaded_folder_;
  bool saves_where_it_loads_ = false;
  bool knows_position_ = false;
  bool has_state_ = false;
  bool state_registered_ = false;
  bool asked_for_steps_ = false;
  bool recoverable_ = false;
  bool started_ = false;
};

/// The checkpoint that a stop wanted is whole, or cannot be had.
void note_stop_served();

/// At an exit in good order, once all ranks are there. Waits for the save under way. If the program
/// `succeeded`, the checkpoints that only the clock asked for are removed.
void conclude_saves(bool succeeded);

}  // namespace shardrun::library
