#pragma once

#include <cstdint>
#include <vector>

#include "runtime/models/block.h"

namespace shardrun::models {

/// The rows of a packed pass in groups of similar length, for an attention kernel that needs padding. Without
/// the groups, one long row would make every short one as costly as itself.
struct LengthGroups {
  /// Each group as a pass of its own, and its number of tokens.
  std::vector<Pass> passes;
  std::vector<std::int64_t> tokens;
  /// The pass's tokens in the order of the groups, and the permutation that undoes that.
  at::Tensor order;
  at::Tensor inverse;
};

/// Padding adds at most a third to a row, but all rows of up to `short_length` tokens share a group. The
/// result is empty if there would be only one group.
LengthGroups group_by_length(const Pass& pass, std::int64_t short_length);

}  // namespace shardrun::models
