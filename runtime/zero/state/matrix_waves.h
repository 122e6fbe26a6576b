#pragma once

#include <cstdint>
#include <vector>

#include "runtime/zero/state/layout.h"

namespace shardrun::zero {

/// A parameter, or one expert's part of it, which starts at the element `begin`.
struct Matrix {
  int parameter = 0;
  std::int64_t begin = 0;
  std::int64_t rows = 0;
  std::int64_t columns = 0;

  std::int64_t numel() const { return rows * columns; }
  /// The part of it that falls in a share; it may be empty.
  Piece piece(const Layout& layout, Share share) const;
};

/// The matrices that are orthogonalised at one time; see Note [Muon on shards].
struct Wave {
  /// By owner. Those of one shape are neighbours.
  std::vector<std::vector<Matrix>> owned;
  /// The most elements that any share has of any one owner's matrices.
  std::int64_t longest = 0;
};

/// Gives each matrix an owner among `ranks`, such that in each wave they have much the same work. The state
/// is cut into `shares`, which is `ranks` or 1. In a wave no rank owns more than `budget` elements, and if
/// the state is sharded none holds more than twice that. The budget must suffice for the largest matrix.
std::vector<Wave> plan_waves(const std::vector<Matrix>& matrices, const Layout& layout, int ranks, int shares,
                             std::int64_t budget);

}  // namespace shardrun::zero
