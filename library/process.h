#pragma once

#include <atomic>
#include <memory>
#include <unordered_map>
#include <vector>

#include "runtime/comm/collectives.h"
#include "runtime/zero/engine.h"
#include "shardrun/world.h"
#include "worker/control/control.h"

namespace shardrun::library {

/// The part of an Engine that other ranks depend on, which therefore outlives it until all ranks agree.
struct Shards {
  /// Null once closed.
  std::unique_ptr<zero::Engine> engine;
  /// Of each parameter: by its identity, and by the storage that its views share.
  std::unordered_map<const c10::TensorImpl*, int> by_tensor;
  std::unordered_map<const c10::StorageImpl*, int> by_storage;
  std::atomic<bool> abandoned = false;
  /// Made by the first save, or taken from a checkpoint that was loaded.
  std::string run_id;
};

/// What all the engines of this process share. It is never destroyed, since that would have to wait for
/// other ranks.
struct Process {
  World world;
  /// Null except under `shardrun run`.
  std::unique_ptr<worker::Control> control;
  std::unique_ptr<KeyValueStore> own_store;
  KeyValueStore* store = nullptr;
  std::unique_ptr<comm::Collectives> collectives;
  std::unique_ptr<zero::Rounds> rounds;
  /// In the order of their creation.
  std::vector<std::shared_ptr<Shards>> shards;
  /// The one whose steps appear in `status`.
  const Shards* reporter = nullptr;
  /// How many saves and loads there have been, which keeps their keys in the store apart.
  std::int64_t transfers = 0;
};

/// Joins with the defaults if need be.
Process& process();

/// Shows in `status` under `shardrun run`.
Progress progress();

/// Frees the shards. Every rank calls it, after a barrier.
void free_shards(Shards& shards, bool keep_weights);

}  // namespace shardrun::library
