#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/config/engine_config.h"

namespace shardrun::zero {

// Note [Units and shards]
// Consecutive parameters are grouped into units, much as FSDP groups them into flat parameters. A unit is
// padded so that it splits into one equal shard for each rank, and a shard may begin or end inside a
// parameter. For each kind of state (masters, gradient sums, each moment), a rank keeps its shards of all
// units end to end in one flat state array.

/// A run of parameters in one flat buffer. One gather or one reduction moves one unit.
struct Unit {
  std::vector<int> parameters;
  /// This includes the padding.
  std::int64_t numel = 0;
  /// Where it starts when all units of its kind, frozen or not, stand end to end.
  std::int64_t offset = 0;
  /// A unit of small parameters, which at stage 3 is not evicted until the weights change.
  bool persistent = false;
  /// Its parameters have weights, and no other state.
  bool frozen = false;
  /// Its parameters are fp32 whatever the compute type.
  bool fp32 = false;
};

/// Where a parameter lies: in which unit, and at which offset from the start of that unit.
struct Placement {
  int unit = 0;
  std::int64_t offset = 0;
  std::int64_t numel = 0;
};

/// Selects slice `index` of `count` equal ones from every unit: a rank's shard, or by default the whole.
struct Share {
  int index = 0;
  int count = 1;

  std::int64_t numel(const Unit& unit) const { return unit.numel / count; }
  std::int64_t begin_in_unit(const Unit& unit) const { return index * numel(unit); }
  std::int64_t begin_in_array(const Unit& unit) const { return unit.offset / count; }
};

/// Elements [begin, begin + numel) of a parameter, which stand at `position` in a state array.
struct Piece {
  int parameter = 0;
  std::int64_t begin = 0;
  std::int64_t numel = 0;
  std::int64_t position = 0;
};

/// A range of a state array inside one unit. What its pieces leave is padding.
struct Chunk {
  std::int64_t position = 0;
  std::int64_t numel = 0;
  std::vector<Piece> pieces;
};

/// Assigns the parameters to units; see Note [Units and shards]. It is the same on all ranks.
class Layout {
 public:
  /// Parameters and shards start on multiples of this: at least 256 bytes in every type.
  static constexpr std::int64_t kAlignment = 128;

  /// `frozen` and `fp32` have an element for each parameter, or are empty if none is so.
  Layout(std::span<const std::int64_t> parameter_numels, const config::ZeroConfig& config, int world_size,
         bool on_gpu, const std::vector<bool>& frozen = {}, const std::vector<bool>& fp32 = {});

  const std::vector<Unit>& units() const { return units_; }
  const std::vector<Placement>& placements() const { return placements_; }
  int unit_of(int parameter) const { return placements_[parameter].unit; }
  int unit_count() const { return static_cast<int>(units_.size()); }
  bool frozen(int parameter) const { return units_[unit_of(parameter)].frozen; }
  /// The total size of the units that train, and of the frozen ones.
  std::int64_t numel() const { return numel_; }
  std::int64_t frozen_numel() const { return frozen_numel_; }
  /// The largest unit that is not persistent, leaving out an embedding and a head that may dwarf the rest.
  std::int64_t typical_unit_numel() const;

  /// The part of a parameter that falls in a share; it may be empty.
  Piece piece(int parameter, Share share) const;
  /// Cuts a share's state array into chunks of up to `max_numel` elements, in order.
  std::vector<Chunk> chunks(Share share, std::int64_t max_numel, bool frozen = false) const;

 private:
  std::vector<Unit> units_;
  std::vector<Placement> placements_;
  std::int64_t numel_ = 0;
  std::int64_t frozen_numel_ = 0;
};

}  // namespace shardrun::zero
