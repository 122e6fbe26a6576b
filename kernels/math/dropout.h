#pragma once

#include <cstdint>

#include "kernels/math/host_device.h"

// See Note [Shared formulas]. Bits is a uint32_t, or a vector of them with F's lanes.
namespace shardrun::kernels {

/// Two rounds of xorshift and multiplication, with the multipliers of Chris Wellons' lowbias32 and a key
/// between them. Its high bits are the well-mixed ones.
template <typename Bits>
SHARDRUN_HD Bits scramble(Bits x, std::uint32_t key) {
  x = (x ^ (x >> 16)) * 0x7feb352dU;
  return (x ^ (x >> 15) ^ key) * 0x846ca68bU;
}

/// A mask that is a function of the seed, the row and the column. So it is the same on any device and with
/// any number of threads, and the backward pass draws it again.
struct Dropout {
  static constexpr int kBits = 24;

  std::uint64_t seed = 0;
  /// The probability times 2^kBits.
  std::uint32_t threshold = 0;
  /// Multiplies the elements that are kept.
  float scale = 1;

  struct Row {
    std::uint32_t offset;
    std::uint32_t key;
    std::uint32_t threshold;
    float scale;

    template <typename F, typename Bits>
    SHARDRUN_HD F apply(F x, Bits column) const {
      return (scramble(column + offset, key) >> (32 - kBits)) >= threshold ? x * scale : F{};
    }
  };

  SHARDRUN_HD bool active() const { return threshold > 0; }

  SHARDRUN_HD Row row(std::int64_t index) const {
    const auto low = static_cast<std::uint32_t>(seed);
    const auto high = static_cast<std::uint32_t>(seed >> 32);
    const auto number = static_cast<std::uint32_t>(index);
    return {scramble(number + low, high), scramble(number + high, low), threshold, scale};
  }
};

}  // namespace shardrun::kernels
