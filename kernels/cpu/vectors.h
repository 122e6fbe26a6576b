#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/cpu/kernels.h"

// Note [One instruction set per object]
// avx512.cpp, avx2.cpp and portable.cpp compile the same loops with different flags. The linker keeps any
// one copy of an inline function, so a copy with AVX-512 in it could end up on the portable path. Hence
// all that they compile is either a template over a class in their unnamed namespace, or always inlined.
// A test checks that their objects export nothing but their tables.
//
// That class, Isa, has:
//   Floats, Bits, Shorts    vectors of float, uint32_t and uint16_t, with one number of lanes
//   Bytes                   a vector of as many uint8_t
//   Doubles                 a vector of half as many doubles
//   sqrt, multiply_add      on Floats
//   extend, truncate        between Shorts and Bits
//   from_fp16, to_fp16      between Shorts and Floats
//   low_half, high_half     from Floats to Doubles
namespace shardrun::kernels::cpu {

/// Loads, stores and arithmetic on whole vectors. The end of an array goes through the same code, padded,
/// so no result depends on an element's position.
template <typename Isa>
struct Vectors : Isa {
  using Floats = typename Isa::Floats;
  using Bits = typename Isa::Bits;
  using Shorts = typename Isa::Shorts;
  using Doubles = typename Isa::Doubles;
  using Four [[gnu::vector_size(16)]] = float;
  static constexpr int kLanes = sizeof(Floats) / sizeof(float);

  /// Calls visit(index, count) for each vector's worth of the range.
  template <typename Visit>
  static void for_each(Range range, Visit visit) {
    std::int64_t index = range.begin;
    for (; index + kLanes <= range.end; index += kLanes) visit(index, kLanes);
    if (index < range.end) visit(index, static_cast<int>(range.end - index));
  }

  /// The lanes from `count` on are zero.
  static Floats load(const float* from, int count) { return read<Floats>(from, count); }
  static Floats load(const Fp16* from, int count) { return Isa::from_fp16(read<Shorts>(from, count)); }
  static Floats load(const Bf16* from, int count) {
    return __builtin_bit_cast(Floats, Isa::extend(read<Shorts>(from, count)) << 16);
  }

  static void store(Floats x, float* to, int count) { write(x, to, count); }
  static void store(Floats x, Fp16* to, int count) { write(Isa::to_fp16(x), to, count); }
  static void store(Floats x, Bf16* to, int count) {
    const auto bits = __builtin_bit_cast(Bits, x);
    const Bits nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    // Rounding would carry some NaNs into infinity or zero.
    const Bits quiet_nan = Bits{} + 0x7fc0;
    write(Isa::truncate(x == x ? nearest_even : quiet_nan), to, count);  // NOLINT(misc-redundant-expression)
  }

  static Floats broadcast(float x) { return x - Floats{}; }
  static Floats abs(Floats x) { return __builtin_bit_cast(Floats, __builtin_bit_cast(Bits, x) & 0x7fffffff); }
  static Floats reciprocal(Floats x) { return 1.0F / x; }

  /// first, first + 1 and so on, modulo 2^32.
  static Bits indices(std::int64_t first) {
    constexpr std::uint32_t kSteps[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return read<Bits>(kSteps, kLanes) + static_cast<std::uint32_t>(first);
  }

  static float total(Floats x) {
    return fold(x, [](auto a, auto b) { return a + b; });
  }
  static float largest(Floats x) {
    return fold(x, [](auto a, auto b) { return a > b ? a : b; });
  }

  /// Sets the lanes from `count` on to `filler`.
  static Floats fill_from(int count, Floats x, float filler) {
    for (int lane = count; lane < kLanes; ++lane) x[lane] = filler;
    return x;
  }

  /// For x <= 0 or NaN, to about one unit in the last place. What would be subnormal becomes 0.
  static Floats exp(Floats x) {
    // x = n ln 2 + r. Adding 1.5 x 2^23 rounds n to an integer, and leaves it in the low bits.
    constexpr float kRounder = 0x1.8p23F;
    constexpr double kLn2 = 0.6931471805599453;
    constexpr float kLn2High = 0x1.62e4p-1F;  // Short enough for an exact product with n.
    const Floats shifted = Isa::multiply_add(x, broadcast(1 / kLn2), broadcast(kRounder));
    const Floats n = shifted - kRounder;
    Floats r = Isa::multiply_add(n, broadcast(-kLn2High), x);
    r = Isa::multiply_add(n, broadcast(kLn2High - kLn2), r);

    constexpr float kTaylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 1.0F / 2, 1, 1};
    Floats series = broadcast(1.0F / 5040);
    for (const float coefficient : kTaylor) series = Isa::multiply_add(series, r, broadcast(coefficient));

    const auto two_to_n = __builtin_bit_cast(Floats, (__builtin_bit_cast(Bits, shifted) + 127) << 23);
    return x < -87.0F ? Floats{} : series * two_to_n;
  }

  template <typename Vector>
  static double sum_of_lanes(Vector x) {
    double sum = 0;
    for (unsigned lane = 0; lane < sizeof(x) / sizeof(x[0]); ++lane) sum += x[lane];
    return sum;
  }

  /// In double precision, where the square of a finite float cannot overflow.
  class SumOfSquares {
   public:
    void add(Floats x) {
      const Doubles low = Isa::low_half(x);
      const Doubles high = Isa::high_half(x);
      sum_ += low * low + high * high;
    }
    double total() const { return sum_of_lanes(sum_); }

   private:
    Doubles sum_{};
  };

 private:
  template <typename Combine>
  static float fold(Floats x, Combine combine) {
    Four parts[kLanes / 4];
    std::memcpy(parts, &x, sizeof(x));
    for (int part = 1; part < kLanes / 4; ++part) parts[0] = combine(parts[0], parts[part]);
    return combine(combine(parts[0][0], parts[0][2]), combine(parts[0][1], parts[0][3]));
  }

  template <typename Vector, typename T>
  static Vector read(const T* from, int count) {
    Vector x{};
    std::memcpy(&x, from, count * sizeof(T));
    return x;
  }

  template <typename Vector, typename T>
  static void write(Vector x, T* to, int count) {
    std::memcpy(to, &x, count * sizeof(T));
  }
};

}  // namespace shardrun::kernels::cpu
