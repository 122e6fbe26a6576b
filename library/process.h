#pragma once

#include <atomic>
#include <chrono>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "shardrun/world.h"
#include "worker/rank/rank.h"

namespace shardrun::library {

/// The part of an Engine that other ranks depend on, which therefore outlives it until all ranks agree.
struct Shards {
  /// Null once closed.
  std::unique_ptr<zero::Engine> engine;
  /// Of each parameter: by its identity, and by the storage that its views share.
  std::unordered_map<const c10::TensorImpl*, int> by_tensor;
  std::unordered_map<const c10::StorageImpl*, int> by_storage;
  std::atomic<bool> abandoned = false;
  /// Whether it has an optimizer.
  bool trains = false;
  /// A training library writes its checkpoints and says when each is whole; see DelegatedSaves.
  bool saves_delegated = false;
  /// The count of updates at which the configuration's schedule began.
  std::int64_t schedule_start = 0;
  /// Made by the first save, or taken from a checkpoint that was loaded.
  std::string run_id;
};

/// How the job's requests stand with the program as a whole; see Note [Automatic saves].
struct ProgramSaves {
  /// Between two saves by the clock; 0 for none.
  double seconds = 0;
  std::chrono::duration<double> longest_step{0};
  bool has_trained = false;
  /// The program has called should_save() or should_stop(), and has heard of what is wanted now.
  bool program_asks = false;
  bool program_knows = false;
  int steps_unserved = 0;
  /// The engine has served a stop. A program with a handler for the signal may run on.
  bool stopped = false;
  /// Why the last request was not served, and until when the coordinator is told so.
  std::string refusal;
  std::chrono::steady_clock::time_point refused_until;
  std::optional<std::string> reported_obstacle;
  /// The checkpoints that only the clock asked for.
  std::vector<checkpoint::Entry> temporary;
  /// What a training library keeps only to recover from.
  std::vector<std::filesystem::path> until_success;
};

/// The rank that a user's program is, with what all its engines share. It is never destroyed, since that
/// would have to wait for other ranks.
struct Process : worker::Rank {
  using Rank::Rank;

  World world;
  std::unique_ptr<zero::Rounds> rounds;
  /// In the order of their creation.
  std::vector<std::shared_ptr<Shards>> shards;
  /// In a script that runs several programs in turn, each counts from a number of its own.
  int engines_made = 0;
  int runs_named = 0;
  /// The newest engine that trains, whose steps and checkpoints are the job's.
  const Shards* reporter = nullptr;
  /// The engines that have made a step since then.
  std::set<const Shards*> training;
  ProgramSaves saves;
};

/// Joins with the defaults if need be.
Process& process();

/// Frees the shards. Every rank calls it, after a barrier.
void free_shards(Shards& shards, bool keep_weights);

}  // namespace shardrun::library
