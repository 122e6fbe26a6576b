#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/math/dropout.h"
#include "kernels/math/host_device.h"

// Note [Moments in 8 bits]
// A float's *level* is its exponent and the first three bits of its fraction, so neighbouring levels are 6 to
// 12% apart. A block of a parameter's elements keeps a base level for each moment, and for each element one
// byte that counts from there. The block's largest value gets the highest code. That leaves a range of 2^16
// for the first moment, which needs a bit for its sign, and of 2^32 for the second, which is a square.
//   - Below that range a first moment becomes zero, but a second moment becomes the lowest code. So rounding
//     there can only shorten a step.
//   - An average with a beta of 0.999 moves by far less than a level in a step, and would freeze if it were
//     rounded to the nearest. So a step rounds up or down at random, without bias. The noise is a hash of the
//     parameter's name, the element and the count of updates.
//   - Encoding a decoded block gives the same block. So checkpoints hold plain fp32 moments, and lose
//   nothing.
//
// See Note [Shared formulas]. Bits is a uint32_t, or a vector of them with F's lanes.
namespace shardrun::kernels {

/// Both moments of kNumel consecutive elements. All zeros stand for moments of zero.
struct QuantisedBlock {
  static constexpr int kNumel = 128;
  /// Its size in 32-bit words.
  static constexpr int kWords = 2 * kNumel / 4 + 1;
  /// How many blocks hold that many elements.
  SHARDRUN_HD static std::int64_t count(std::int64_t numel) { return (numel + kNumel - 1) / kNumel; }

  /// A byte for each element, in words so that a GPU's thread can move four at once.
  std::uint32_t codes[2][kNumel / 4];
  std::uint16_t bases[2];
};
static_assert(sizeof(QuantisedBlock) == 4 * QuantisedBlock::kWords);

template <typename To, typename From>
SHARDRUN_HD To with_same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

/// The code of the first moment (0) or the second (1).
template <int kMoment>
struct MomentCode {
  static constexpr int kDroppedBits = 20;
  /// As noise, it rounds to the nearest level.
  static constexpr std::uint32_t kHalfLevel = 1U << (kDroppedBits - 1);
  static constexpr std::uint32_t kHighest = kMoment == 0 ? 0x7f : 0xff;
  static constexpr std::uint32_t kSign = 0xff & ~kHighest;

  /// Each moment takes half of the hash, and spreads it evenly over the dropped bits.
  template <typename Bits>
  SHARDRUN_HD static Bits noise(Bits element, std::uint64_t seed) {
    const Bits hash =
        scramble(element + static_cast<std::uint32_t>(seed), static_cast<std::uint32_t>(seed >> 32));
    const Bits half = kMoment == 0 ? (hash ^ (hash >> 16)) & 0xffff : hash >> 16;
    return (half << 4) | 8;
  }

  template <typename F, typename Bits>
  SHARDRUN_HD static Bits level(F x, Bits noise) {
    return ((with_same_bits<Bits>(x) & 0x7fffffff) + noise) >> kDroppedBits;
  }

  SHARDRUN_HD static std::uint32_t base(std::uint32_t top_level) {
    return top_level > kHighest ? top_level - kHighest : 0;
  }

  template <typename F, typename Bits>
  SHARDRUN_HD static Bits encode(F x, Bits level, std::uint32_t base) {
    const Bits bits = with_same_bits<Bits>(x);
    const Bits lowest = (bits << 1) != 0 ? Bits{} + kMoment : Bits{};
    return level > base ? (level - base) | ((bits >> 24) & kSign) : lowest;
  }

  template <typename F, typename Bits>
  SHARDRUN_HD static F decode(Bits code, std::uint32_t base) {
    const Bits bits = (((code & kHighest) + base) << kDroppedBits) | ((code & kSign) << 24);
    return with_same_bits<F>(code != 0 ? bits : Bits{});
  }
};

}  // namespace shardrun::kernels
