#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#include "runtime/offload/state_array.h"
#include "runtime/zero/state/context.h"

namespace shardrun::zero {

/// Reduces the gradients of a few rows of an embedding onto the sharded sums; see Note [Embeddings by row].
/// The dense gradient is never made, and the sums are cleared only where the last step wrote.
class RowGradients {
 public:
  RowGradients(Context& context, offload::StateArray& sums);

  /// `rows` must be distinct, and `values` has a row for each.
  void add(int unit, std::vector<std::int64_t> rows, at::Tensor values);
  /// The first unit with rows that have not been reduced yet.
  std::optional<int> waiting() const;

  /// Every rank calls it, with no other reduction of the unit under way. `squares` gets the sum of squares of
  /// this rank's whole shard.
  void reduce(int unit, ops::Onto onto, const at::Tensor& squares);
  /// Says that something else has written the unit's sums.
  void forget(int unit) { written_[unit].reset(); }
  /// Whether only rows have been written, which are cheaper to clear than the unit is to make anew.
  bool tracks(int unit) const { return written_[unit].has_value(); }

 private:
  struct Rows {
    std::vector<std::int64_t> indices;
    at::Tensor values;
  };

  Context& context_;
  offload::StateArray& sums_;
  std::map<int, std::vector<Rows>> waiting_;
  /// For each unit, the sorted cells of this rank's sums that may not be zero. Unset if any may be nonzero.
  std::vector<std::optional<std::vector<std::int64_t>>> written_;
};

}  // namespace shardrun::zero
