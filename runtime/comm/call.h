#pragma once

#include <cstdint>
#include <string>

#include <c10/core/ScalarType.h>

namespace shardrun::comm {

/// What a rank was asked to do. It travels with every message, so that ranks which disagree get an
/// error and not each other's bytes.
struct Call {
  enum class Kind : std::int8_t { kAllGather, kReduceScatter, kSum, kMin, kMax, kOr, kAllToAll };

  Kind kind = Kind::kSum;
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  /// The size of one rank's shard, an all_to_all's longest message, or the number of values in an all_reduce.
  std::int64_t numel = 0;
  /// Counts the group's calls of every kind, from 1.
  std::int64_t sequence = 0;
  /// A digest of the calls before this one. It is the only check on those that went through NCCL.
  std::uint64_t history = 0;

  /// Makes this the call that follows `previous`.
  void follow(const Call& previous);
  std::string describe() const;
};

/// Throws an Error that describes both calls, unless they are the same.
void check_agreement(const Call& ours, int rank, const Call& theirs, int peer);

}  // namespace shardrun::comm
