#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#include "runtime/offload/state_array.h"
#include "runtime/zero/state/context.h"

namespace shardrun::zero {

/// Gradients of a few rows of an embedding, on their way to sharded sums. Neither a rank nor a message ever
/// holds the embedding's zeros, and the sums are cleared only where the last step wrote.
class RowGradients {
 public:
  RowGradients(Context& context, offload::StateArray& sums);

  /// `rows` are distinct, and `values` has one for each.
  void add(int unit, std::vector<std::int64_t> rows, at::Tensor values);
  /// The first unit that has some to reduce.
  std::optional<int> waiting() const;

  /// Every rank calls it, with no other reduction of the unit under way. `squares` gets the sum of squares of
  /// this rank's whole shard.
  void reduce(int unit, ops::Onto onto, const at::Tensor& squares);
  /// Says that something else has written the unit's sums.
  void forget(int unit) { written_[unit].reset(); }

 private:
  struct Rows {
    std::vector<std::int64_t> indices;
    at::Tensor values;
  };

  Context& context_;
  offload::StateArray& sums_;
  std::map<int, std::vector<Rows>> waiting_;
  /// By unit, where known: the cells of this rank's sums outside which all are zero, in order.
  std::vector<std::optional<std::vector<std::int64_t>>> written_;
};

}  // namespace shardrun::zero
