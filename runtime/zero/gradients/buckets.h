#pragma once

#include <cstdint>
#include <vector>

#include <ATen/core/Tensor.h>

#include "runtime/zero/state/context.h"

namespace shardrun::zero {

/// Where each unit's gradients wait, in the compute type, for its next reduction.
class Buckets {
 public:
  explicit Buckets(const Context& context);

  bool started(int unit) const { return buckets_[unit].defined(); }
  bool filled(int parameter) const { return slots_[parameter] == Slot::kFilled; }

  /// The parameter's flat place, for its gradient to be computed in; or undefined. It stays valid, and
  /// unchanged, whatever happens to the bucket.
  at::Tensor lend(int parameter);
  /// For a parameter that is not filled. A gradient that is in its place already is not copied.
  void fill(int parameter, const at::Tensor& gradient);
  /// Takes the bucket up to its last gradient, with zeros wherever none came.
  at::Tensor close(int unit);

 private:
  enum class Slot : std::uint8_t { kEmpty, kLent, kFilled };

  at::Tensor place(int parameter);
  /// Leaves the lent places to their borrowers, and goes on with a copy of the bucket.
  void abandon_loans(int unit);

  const Context& context_;
  std::vector<at::Tensor> buckets_;
  std::vector<Slot> slots_;
  /// By parameter: whether a loan has come to nothing, as it does for a weight that is used twice.
  std::vector<bool> defaulted_;
};

}  // namespace shardrun::zero
