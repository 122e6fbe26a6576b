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
  bool filled(int parameter) const { return states_[parameter] == State::kFilled; }

  /// Returns the parameter's slice of its bucket, for its gradient to be computed in, or an undefined tensor.
  /// Whatever then happens to the bucket, nothing else writes to that memory.
  at::Tensor reserve(int parameter);
  /// Stores the gradient of a parameter that is not filled. One that was computed in its slice is not copied.
  void fill(int parameter, const at::Tensor& gradient);
  /// Removes the bucket and returns it, cut off after its last gradient and with zeros wherever none came.
  at::Tensor close(int unit);

 private:
  enum class State : std::uint8_t { kEmpty, kReserved, kFilled };

  at::Tensor slice_of(int parameter);
  /// Goes on with a copy of the bucket if any slice is reserved, since its caller may still be using it.
  void cancel_reservations(int unit);

  const Context& context_;
  std::vector<at::Tensor> buckets_;
  std::vector<State> states_;
  /// Set for a parameter whose gradient came from other memory than it had reserved, as happens when autograd
  /// adds up two uses of a weight. Reserving for it again would only cost a copy of the bucket.
  std::vector<bool> never_reserve_;
};

}  // namespace shardrun::zero
