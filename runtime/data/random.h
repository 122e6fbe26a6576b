#pragma once

#include <cstdint>

#include "runtime/base/seeds.h"

namespace shardrun::data {

/// Random numbers that are the same with every compiler, which those of <random> are not.
class Random {
 public:
  explicit Random(std::uint64_t seed) : seed_(seed) {}

  /// In [0, bound). The bias, bound / 2^64, is too small to see.
  std::int64_t below(std::int64_t bound) { return static_cast<std::int64_t>(next() % bound); }
  /// In [0, 1).
  double uniform() { return static_cast<double>(next() >> 11) * 0x1p-53; }

 private:
  std::uint64_t next() { return mix(seed_ ^ mix(drawn_++)); }

  std::uint64_t seed_;
  std::uint64_t drawn_ = 0;
};

}  // namespace shardrun::data
