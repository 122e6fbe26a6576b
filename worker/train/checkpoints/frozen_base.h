#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "runtime/checkpoint/reader.h"
#include "worker/rank/rank.h"
#include "worker/train/workload.h"

namespace shardrun::worker {

/// The part of a model that checkpoints leave in its own files; see Note [Adapters].
class FrozenBase {
 public:
  /// The ranks share the work of reading it all, so every rank calls it. Throws InputError. `run` must have
  /// an adapter, and outlive this object.
  FrozenBase(const Workload& run, Rank& rank);

  /// By parameter, as checkpoint::checksum_of_values() gives them.
  const std::map<std::string, std::int64_t>& checksums() const { return checksums_; }
  /// Of all those, and of the adapter that the job starts from.
  std::string checksum() const;

  /// Reads the base for the engine.
  StateReader reader() const { return with_rounded_base(run_, read_); }

  /// Takes the base out of a manifest that lists all parameters.
  void leave_out(checkpoint::Manifest& manifest) const;
  /// Gives the engine the masters that a checkpoint holds, and leaves the base as it is. Every rank calls it.
  void load_adapter(zero::Engine& engine, const checkpoint::Reader& checkpoint,
                    const Progress& progress) const;

 private:
  const Workload& run_;
  StateReader read_;
  std::map<std::string, std::int64_t> checksums_;
};

}  // namespace shardrun::worker
