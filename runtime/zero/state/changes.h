#pragma once

#include <cstdint>
#include <functional>

#include <ATen/core/Tensor.h>

#include "runtime/comm/collectives.h"

namespace shardrun::zero {

/// New values for some elements of one parameter. The tensors are flat, and undefined for no change.
struct Change {
  at::Tensor values;
  /// Which elements; undefined for all.
  at::Tensor mask;

  /// Applies the part that starts at element `begin` and is as long as `target`.
  void apply(std::int64_t begin, const at::Tensor& target) const;
};

/// The elements whose bits differ. The others keep their masters, which may have more digits.
Change difference(const at::Tensor& before, const at::Tensor& after);

/// A hash of a contiguous tensor's bytes, never 0.
std::int64_t digest(const at::Tensor& tensor);

/// Calls `apply` on every rank for each rank's change to a parameter of `numel` elements, so that where
/// they disagree the lowest rank's stays. Nothing is sent where all have the same.
void merge(const Change& mine, std::int64_t numel, comm::Collectives& collectives, c10::Device device,
           const std::function<void(const Change&)>& apply);

/// Rank 0's flat floating-point values, on every rank.
at::Tensor values_of_rank_zero(const at::Tensor& mine, comm::Collectives& collectives, c10::Device device);

}  // namespace shardrun::zero
