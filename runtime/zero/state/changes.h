#pragma once

#include <cstdint>
#include <functional>

#include <ATen/core/Tensor.h>

#include "runtime/comm/collectives.h"

namespace shardrun::zero {

/// New values for some elements of one parameter; see Note [Writes to parameters]. The tensors are flat, and
/// `values` is undefined if nothing changed.
struct Change {
  /// How the values came about; see Note [Masters under writes].
  enum class Kind { kComputed, kCopied, kRounded };

  at::Tensor values;
  /// True for the elements that changed. If it is undefined, all did.
  at::Tensor mask;
  Kind kind = Kind::kComputed;

  /// Applies the part that starts at element `begin` and is as long as `target`.
  void apply(std::int64_t begin, const at::Tensor& target) const;
};

/// Selects the elements whose bits differ. The others keep their fp32 masters, which are more precise.
Change difference(const at::Tensor& before, const at::Tensor& after);

/// The sum of the ranks' flat `values`, in fp32. A rank may give an undefined tensor. Every rank calls it.
at::Tensor sum_over_ranks(const at::Tensor& values, std::int64_t numel, comm::Collectives& collectives,
                          c10::Device device);

/// A hash of a contiguous tensor's bytes, never 0.
std::int64_t digest(const at::Tensor& tensor);

/// Calls `apply` on every rank with each rank's change to a parameter of `numel` elements. The lowest rank's
/// comes last, so it wins where they disagree. If all made the same change, only hashes are sent.
void merge(const Change& mine, std::int64_t numel, comm::Collectives& collectives, c10::Device device,
           const std::function<void(const Change&)>& apply);

/// Returns rank 0's flat floating-point values on every rank. Every rank calls it.
at::Tensor values_of_rank_zero(const at::Tensor& mine, comm::Collectives& collectives, c10::Device device);

}  // namespace shardrun::zero
